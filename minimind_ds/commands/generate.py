"""`minimind-ds generate`."""

from __future__ import annotations

import sys
from collections.abc import Iterator

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from tyro.conf import Positional

from minimind_ds.commands.output import note, warn
from minimind_ds.config.settings import Settings
from minimind_ds.terminal import printable


class Flags(Settings):
    """Continue a text, or chat."""

    model: Positional[str]
    """A run folder, checkpoint, model folder, hub name or upstream .pth."""
    prompt: str | None = None
    """The text to continue or, with --chat, one question to answer."""
    chat: bool = False
    """Use the chat template. Without --prompt, read questions until the end of input; /clear forgets them."""
    system: str | None = None
    """A system message for --chat."""
    tokenizer: str | None = None
    """For a .pth, which comes with none."""
    max_new_tokens: PositiveInt = 256
    temperature: NonNegativeFloat = 0.8
    """0 always takes the likeliest token."""
    top_k: NonNegativeInt = 50
    """Sample among this many tokens; 0 is all."""
    top_p: float = Field(default=0.95, gt=0, le=1)
    """Sample among the likeliest tokens that add up to this."""
    seed: int | None = Field(default=None, ge=0, lt=2**63)
    """Makes the sampling repeatable."""


def _print_stream(parts: Iterator[str]) -> str:
    text = ""
    for part in parts:
        print(printable(part), end="", flush=True)
        text += part
    print()
    return text


def _valid_unicode(text: str) -> str:
    """A terminal can deliver half a character, after a backspace over Chinese text."""
    return text.encode(errors="ignore").decode()


def _questions() -> Iterator[str]:
    while True:
        try:
            if question := _valid_unicode(input("you> " if sys.stdin.isatty() else "")).strip():
                yield question
        except UnicodeDecodeError:
            note("that line was not valid text; type it again")
        except EOFError:
            return


def run(flags: Flags) -> int:
    """Do the command, and return its exit status."""
    from minimind_ds.inference.generator import Sampling
    from minimind_ds.inference.loaded_model import LoadedModel

    model = LoadedModel(flags.model, flags.tokenizer, warn)
    sampling = Sampling(flags.max_new_tokens, flags.temperature, flags.top_k, flags.top_p)
    prompt = _valid_unicode(flags.prompt or "")
    trained_on = model.saved.trained_on
    if trained_on and trained_on.uses_chat_template != flags.chat:
        note("note: this model was not fine-tuned to chat" if flags.chat else "note: this model is meant for --chat")
    if not flags.chat:
        if flags.system:
            warn("--system has no effect without --chat")
        print(printable(prompt), end="")
        _print_stream(model.continue_text(prompt, sampling, flags.seed))
        return 0
    opening = [{"role": "system", "content": _valid_unicode(flags.system)}] if flags.system else []
    messages = list(opening)
    for question in [prompt] if prompt else _questions():
        if question == "/clear":
            messages = list(opening)
            continue
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": _print_stream(model.reply(messages, sampling, flags.seed))})
    return 0
