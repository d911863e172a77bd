"""Render a chat template as transformers does, within a bound on its work, and find the assistant's tokens in it."""

from __future__ import annotations

import json
import os
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
import numpy as np
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment
from numpy.typing import NDArray

from minimind_ds.data.read.documents import Conversation, Message
from minimind_ds.data.read.formats import BadRecord
from minimind_ds.data.tokenize.tokenizer import PART_CHARACTERS, Tokenizer, in_parts
from minimind_ds.errors import InputError

# Loop rounds and calls in one rendering: so many, and some more for each message.
MAX_STEPS, MAX_STEPS_A_MESSAGE = 200_000, 1000
MAX_REPETITION = 1_000_000
# What `strftime_now` gives. The real date would change the tokens from one day to the next.
TODAY = datetime(2025, 1, 1)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _BoundedSandbox(ImmutableSandboxedEnvironment):
    """A template comes with a downloaded model, and must not be able to hang the run."""

    intercepted_binops = frozenset(["*", "**"])
    steps_left = 0

    def spend_step(self) -> None:
        self.steps_left -= 1
        if self.steps_left < 0:
            _refuse("it loops without end")

    def counted(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self.spend_step()
            yield item

    def call(self, context: Any, function: Any, /, *arguments: Any, **options: Any) -> Any:  # type: ignore[override]
        self.spend_step()
        return super().call(context, function, *arguments, **options)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        sizes = [abs(side) if isinstance(side, int | float) else len(side) for side in (left, right)]
        if sizes[0] * sizes[1] > MAX_REPETITION or (operator == "**" and sizes[1] > 64):
            _refuse(f"it computes too large a value with {operator}")
        return super().call_binop(context, operator, left, right)


class ChatTemplate:
    """A compiled template. Every failure of it is a `jinja2.TemplateError`."""

    def __init__(self, source: str, bos: str, eos: str) -> None:
        sandbox = _BoundedSandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        sandbox.filters["counted"] = sandbox.counted
        sandbox.globals |= {"raise_exception": _refuse, "bos_token": bos, "eos_token": eos}
        sandbox.globals["strftime_now"] = TODAY.strftime
        # transformers' {% generation %} only marks the replies, which we find by ourselves.
        tree = sandbox.parse(re.sub(r"(\{%-?\s*)(end)?generation\b", r"\1\2with", source))
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = nodes.Filter(loop.iter, "counted", [], [], None, None, lineno=loop.lineno)
        tree.set_environment(sandbox)
        self._sandbox = sandbox
        self._template = sandbox.from_string(tree)

    def render(self, messages: list[Any], tools: Any, **switches: bool) -> str:
        """The conversation as text."""
        self._sandbox.steps_left = MAX_STEPS + MAX_STEPS_A_MESSAGE * len(messages)
        try:
            return self._template.render(messages=messages, tools=tools, **switches)
        except jinja2.TemplateError:
            raise
        except Exception as error:  # a template is a program, and fails as any does
            raise jinja2.TemplateError(f"{type(error).__name__}: {error}") from None


# Put inside special tokens that a message spells out, so that they cannot pass for the template's own.
# It is a lone surrogate, which the readers let into no text.
QUOTE = "\ud800"
THINKING_SWITCHES = ("enable_thinking", "open_thinking", "thinking")  # Qwen3's, minimind-3's and DeepSeek's


@dataclass(frozen=True)
class Rendered:
    """A conversation as text."""

    text: str
    replies: list[tuple[int, int]]  # character spans, end token included
    quoted: list[int]  # a character inside each special token that is only text


def _ids_and_ends(encoding: Any) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """Each token's id, and the character at which it ends."""
    return np.array(encoding.ids, np.int32), np.array([end for _, end in encoding.offsets], np.int64)


class ChatFormat:
    """A tokenizer's chat template, and what it writes around a reply."""

    def __init__(self, tokenizer: Tokenizer, thinking: bool | None = None) -> None:
        """`thinking` sets the template's switch for thoughts. None leaves it as the template has it."""
        self.tokenizer = tokenizer
        self._switches: dict[str, bool] = {}
        self.warning: str | None = None
        self._specials = re.compile("|".join(map(re.escape, tokenizer.specials)) or "$^")
        try:
            self._template = ChatTemplate(tokenizer.chat_template, tokenizer.bos, tokenizer.eos)
            self._reply_prompt, self._reply_header, self._reply_end = self._learn_reply_frame()
        except (jinja2.TemplateError, BadRecord) as error:
            raise InputError(f"the tokenizer's chat template cannot be used: {error}") from None
        if thinking is not None:
            self._switch_thinking(thinking)

    def _switch_thinking(self, thinking: bool) -> None:
        prompts = set()
        for value in (not thinking, thinking):
            self._switches = dict.fromkeys(THINKING_SWITCHES, value)
            prompts.add(self.text([{"role": "user", "content": "?"}], prompt=True))
        if thinking and len(prompts) == 1:
            raise InputError(
                "--thinking has no effect: this model's chat template has no switch for thoughts. Such a model "
                "thinks if it was taught to, so leave the flag out."
            )
        if len(prompts) == 1:
            self.warning = "--no-thinking has no effect: this model's chat template has no switch for thoughts"

    def _learn_reply_frame(self) -> tuple[str, str, str]:
        """What the template writes to ask for a reply, what opens every reply, and the token that closes one."""
        question = [{"role": "user", "content": "?"}]
        asked, prompted = self.text(question), self.text(question, prompt=True)
        replies = [{"role": "assistant", "content": "\1", **extra} for extra in ({}, {"reasoning_content": "\2"})]
        answered = [self.text([*question, reply]) for reply in replies]
        header = os.path.commonprefix([prompted, *answered])[len(asked) :].split("<think>")[0]
        end = self._specials.search(answered[0].rpartition("\1")[2])
        if not prompted.startswith(asked) or not self._specials.search(header) or not end:
            raise jinja2.TemplateError("it does not open and close replies with special tokens, as ChatML does")
        return prompted[len(asked) :], header, end[0]

    def text(self, messages: list[Message], tools: Any = None, prompt: bool = False) -> str:
        """The template's output. With `prompt` it ends by asking for a reply."""
        try:
            return self._template.render(messages, tools, add_generation_prompt=prompt, **self._switches)
        except jinja2.TemplateError as error:
            raise BadRecord(f"the chat template refuses this conversation: {error}") from None

    def _quote(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._specials.sub(lambda found: found[0][0] + QUOTE + found[0][1:], value)
        if isinstance(value, dict):
            return {self._quote(key): self._quote(item) for key, item in value.items()}
        return [self._quote(item) for item in value] if isinstance(value, list) else value

    def render(self, conversation: Conversation, prompt: bool = False) -> Rendered:
        """The template's output, with the places of the replies."""
        text = self.text(self._quote(conversation.messages), self._quote(conversation.tools), prompt)
        quotes = [found.start() for found in re.finditer(QUOTE, text)]
        spans, end = [], 0
        while (start := text.find(self._reply_header, end)) >= 0:
            # What the generation prompt supplies, such as an empty thought, is not the assistant's to learn.
            start += len(self._reply_prompt if text.startswith(self._reply_prompt, start) else self._reply_header)
            if (end := text.find(self._reply_end, start)) < 0:
                break
            end += len(self._reply_end)
            spans.append((start, end))
        replies = [(a - bisect_left(quotes, a), b - bisect_left(quotes, b)) for a, b in spans]
        return Rendered(text.replace(QUOTE, ""), replies, [place - count for count, place in enumerate(quotes)])

    def encode(self, rendered: Sequence[Rendered]) -> list[tuple[NDArray[np.int32], NDArray[np.bool_]]]:
        """The ids of each conversation, and a mask that is true on the assistant's."""
        is_long = [len(one.text) > PART_CHARACTERS for one in rendered]  # those go in parts, to save memory
        short_texts = [one.text for one, long in zip(rendered, is_long, strict=True) if not long]
        encodings = iter(self.tokenizer.with_specials.encode_batch(short_texts, add_special_tokens=False))
        encoded = []
        for one, long in zip(rendered, is_long, strict=True):
            ids, ends = self._encode_in_parts(one.text) if long else _ids_and_ends(next(encodings))
            encoded.append(self._masked(one, ids, ends))
        return encoded

    def _encode_in_parts(self, text: str) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        all_ids, all_ends = [], []
        done = 0
        for part in in_parts(text, keep_whole=self._specials):
            ids, ends = _ids_and_ends(self.tokenizer.with_specials.encode(part, add_special_tokens=False))
            all_ids.append(ids)
            all_ends.append(ends + done)
            done += len(part)
        return np.concatenate(all_ids), np.concatenate(all_ends)

    def _masked(
        self, rendered: Rendered, ids: NDArray[np.int32], ends: NDArray[np.int64]
    ) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
        mask = np.zeros(len(ids), np.bool_)
        for span in rendered.replies:
            first, last = np.searchsorted(ends, span, side="right")
            mask[first:last] = True
        if not rendered.quoted:
            return ids, mask
        spelled = [[token] for token in ids.tolist()]
        for index in np.searchsorted(ends, rendered.quoted, side="right"):
            spelled[index] = self.tokenizer.encode(self.tokenizer.decode([ids[index]]))
        return np.concatenate(spelled, dtype=np.int32), mask.repeat([len(tokens) for tokens in spelled])

    def prompt_ids(self, messages: list[Message], tools: list[Any] | None = None) -> list[int]:
        """The tokens that ask for a reply to `messages`."""
        return list(self.encode([self.render(Conversation(messages, tools), prompt=True)])[0][0].tolist())

    def last_reply(self, messages: list[Message]) -> str:
        """What the model would have to write for the last message."""
        rendered = self.render(Conversation(messages))
        return rendered.text[slice(*rendered.replies[-1])] if rendered.replies else ""

    def result_ids(self, results: list[Message]) -> list[int]:
        """The tokens between a turn that called tools and the next turn.

        They are cut from a made-up conversation. The real one is never rendered again, since a template may rewrite
        earlier turns, and the model's own tokens need not be the ones that its text would be given.
        """
        call = {"type": "function", "function": {"name": "f", "arguments": {}}}
        opening: list[Message] = [
            {"role": "user", "content": "?"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        ids, is_reply = self.encode([self.render(Conversation([*opening, *results]), prompt=True)])[0]
        return list(ids[np.flatnonzero(is_reply)[-1] + 1 :].tolist())

    @cached_property
    def opened_thought(self) -> str:
        """The start of a thought, if the template writes one when it asks for a reply."""
        _, opener, rest = self.text([{"role": "user", "content": "?"}], prompt=True).rpartition("<think>")
        return opener + rest if opener and not rest.strip() else ""

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end a reply."""
        return sorted({*self.tokenizer.stop_ids, self.tokenizer.vocabulary[self._reply_end]})


def stop_ids_of(tokenizer: Tokenizer, may_chat: bool) -> list[int]:
    """All that a model must stop at: the end of a text and, if it may chat, whatever closes a reply."""
    if may_chat:
        with suppress(InputError):  # a base model's template may be one that we cannot use
            return ChatFormat(tokenizer).stop_ids
    return tokenizer.stop_ids
