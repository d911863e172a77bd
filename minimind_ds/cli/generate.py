"""`minimind-ds generate`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pydantic import model_validator

from minimind_ds.cli.output import JsonFlag, note, print_json, transcript, warn
from minimind_ds.config.replies import TABLE_SUFFIXES, ReplySettings, Sampling, is_server
from minimind_ds.config.settings import flag_name
from minimind_ds.data.read.documents import Conversation, Message
from minimind_ds.errors import RunError
from minimind_ds.generation.episode import Backend, Request
from minimind_ds.terminal import printable

FOR_FILES = ("samples", "reward", "keep", "min_reward", "as_json")


class Flags(ReplySettings):
    """Continue a text, chat, or answer every prompt of a file."""

    prompt: str | None = None
    """The text to continue or, for a chat, one question to answer."""
    chat: bool | None = None
    """Default: if the model was trained to. Without --prompt, it reads questions until the end of input or /clear."""
    system: str | None = None
    """A system message, which asks for a chat."""
    out: Path | None = None
    """With --data: a .jsonl of conversations, or a .csv or .xlsx of the rows with replies. A rerun goes on."""
    keep: Literal["all", "best", "pairs"] = "all"
    """Every sample; each prompt's best by --reward; or its best against its worst, as preference pairs."""
    min_reward: float | None = None
    """Keep only the replies, or the pairs' chosen replies, that earn at least this."""
    as_json: JsonFlag = False

    @property
    def reads_prompts(self) -> bool:
        return True

    @model_validator(mode="after")
    def _one_mode(self) -> Flags:
        if bool(self.data) != bool(self.out):
            raise ValueError("--data and --out go together: the replies to a file's prompts are written to a file")
        of_other_mode = ("prompt", "system") if self.data else FOR_FILES
        for name in filter(self.is_changed, of_other_mode):
            flag = "--json" if name == "as_json" else flag_name(name)
            raise ValueError(f"{flag} has no effect {'with' if self.data else 'without'} --data")
        if self.chat is False and (
            self.system or self.thinking is not None or self.tools or self.data or self.api_model
        ):
            raise ValueError("--no-chat continues a text, so it goes only with --prompt and a model on this machine")
        if (self.keep != "all" or self.min_reward is not None) and not self.reward:
            raise ValueError("--keep and --min-reward choose among the replies by their --reward; name one")
        if self.keep == "pairs" and self.samples < 2:
            raise ValueError("--keep pairs needs several replies to each prompt; give --samples 4, for instance")
        ending = self.out.suffix.lower() if self.out else ".jsonl"
        if ending not in (".jsonl", ".ndjson", *TABLE_SUFFIXES):
            raise ValueError(f"--out {self.out} must end in .jsonl, .csv or .xlsx")
        if ending in TABLE_SUFFIXES and self.samples > 1 and self.keep != "best":
            raise ValueError("a table has one reply in each row, so with --samples give --keep best, or write a .jsonl")
        return self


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


def _chat(flags: Flags, reply: Callable[[list[Message]], list[Message]], remembers: bool = True) -> None:
    """`reply` prints the model's turns, and returns them."""
    opening = [{"role": "system", "content": _valid_unicode(flags.system)}] if flags.system else []
    messages = list(opening)
    for question in [_valid_unicode(flags.prompt)] if flags.prompt else _questions():
        if question == "/clear" or not remembers:
            messages = list(opening)
        if question == "/clear":
            continue
        messages.append({"role": "user", "content": question})
        messages += reply(messages)


def _print_episode(backend: Backend, flags: Flags, tools: list[Any] | None, messages: list[Message]) -> list[Message]:
    """This is for replies that come whole: those with tools, a server's, and labels."""
    [(_, episode)] = backend.episodes([Request(Conversation(messages, tools), flags.seed)])
    if episode.failure:
        raise RunError(f"no reply: {episode.failure}")
    print(transcript(episode.messages), flush=True)
    for name, value in episode.certainty.items():
        note(f"{name.replace('_', ' ')} {value:.2f}")
    if episode.is_cut:
        note("note: --max-new-tokens or --max-turns cut this reply off")
    return episode.messages


def _chat_in_episodes(flags: Flags) -> None:
    from minimind_ds.evaluation.answerer import Answerer
    from minimind_ds.runtime.cluster import Cluster

    with ExitStack() as cleanup:
        answerer = Answerer(flags, Sampling(), Cluster(), note, cleanup)
        backend, _ = answerer.open_model(flags.model)
        _chat(flags, partial(_print_episode, backend, flags, answerer.toolbox.schemas if answerer.toolbox else None))


def _stream(flags: Flags) -> None:
    from minimind_ds.generation.choosing import constrained_decoder_for
    from minimind_ds.generation.loaded_model import LoadedModel, may_chat

    model = LoadedModel(
        flags.model, flags.tokenizer, warn, flags.thinking, precision=flags.precision, model_code=flags.model_code
    )
    sampling = flags.sampling(Sampling(), flags.model)
    is_chat_model = may_chat(model.saved, model.tokenizer)
    chats = flags.chat
    if chats is None:  # a .pth does not tell how it was trained
        chats = bool(flags.system) or flags.thinking is not None or (is_chat_model and model.saved.path.is_dir())
    if (chats or flags.choices) and (decoder := constrained_decoder_for(model, flags)):
        _chat(flags, partial(_print_episode, decoder, flags, None), remembers=False)  # as rows stand alone
        return
    if chats:
        if not is_chat_model:
            note("note: this model was not fine-tuned to chat")

        def reply(messages: list[Message]) -> list[Message]:
            text = _print_stream(model.reply(messages, sampling, flags.seed))
            if model.was_cut:
                note("note: --max-new-tokens cut this reply off")
            return [{"role": "assistant", "content": text}]

        _chat(flags, reply)
        return
    prompt = _valid_unicode(flags.prompt or "")
    print(printable(prompt), end="")
    _print_stream(model.continue_text(prompt, sampling, flags.seed))


def _answer_files(flags: Flags, out: Path) -> int:
    from minimind_ds.evaluation.answerer import with_own_templates
    from minimind_ds.evaluation.bulk import write_replies

    summary = write_replies(with_own_templates(flags), out, flags.keep, flags.min_reward, note)
    if summary is None:  # on another rank than the first
        return 0
    if flags.as_json:
        print_json(summary)
    else:
        replies = f"{summary['lines']:,} lines, from {summary['prompts']:,} prompts"
        if "rows" in summary:
            replies = f"{summary['rows']:,} rows, of which {summary['lines']:,} have a reply"
        print(printable(f"{out} has {replies}"))
    if failed := summary["failed_prompts"]:
        note(f"error: {len(failed):,} prompts got no reply, such as prompt {failed[0]}. The same command tries again.")
    elif not summary["lines"]:
        note("error: no reply was kept. Read some with --keep all, or raise --samples or --max-new-tokens.")
    return int(bool(failed) or not summary["lines"])


COMMON = [
    "prompt",
    "chat",
    "system",
    "data",
    "out",
    "max_new_tokens",
    "temperature",
    "choices",
    "tools",
    "reward",
    "keep",
]
GROUPS = {"common": COMMON}


def run(flags: Flags) -> int:
    """Do the command, and return its exit status."""
    if flags.out:
        return _answer_files(flags, flags.out.expanduser())
    if flags.tools or is_server(flags.model):
        _chat_in_episodes(flags)
    else:
        _stream(flags)
    return 0
