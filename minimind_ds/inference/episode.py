"""An episode is a prompt and all that follows it: the model's turns, and the tools' results. Needs no torch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from minimind_ds.data.read.documents import Conversation, Message
from minimind_ds.files import json_digest

DEFAULT_MAX_TURNS = 4


class Request(NamedTuple):
    """One episode to run."""

    conversation: Conversation
    seed: int | None = None  # None is a fresh one
    tokens: Sequence[int] = ()  # the conversation's, if they are known already


@dataclass
class Episode:
    """A server tells no token ids, so there those three lists stay empty."""

    messages: list[Message] = field(default_factory=list)  # those after the prompt
    prompt: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # those after the prompt
    is_written: list[bool] = field(default_factory=list)  # for each of `tokens`: whether the model chose it
    reply_tokens: int = 0  # how many it chose
    log_probability: float = 0.0  # of those together
    is_cut: bool = False  # by the limit on tokens or on turns, so that it has no last word
    tool_calls: int = 0
    tool_errors: int = 0
    failure: str | None = None  # why there is no reply
    may_retry: bool = False  # whether that failure may pass
    is_outage: bool = False  # whether it is the server's as a whole, and not this prompt's

    @property
    def turns(self) -> int:
        """The model's."""
        return sum(message["role"] == "assistant" for message in self.messages)


class Responder(Protocol):
    """A model on this machine, or behind a server."""

    def episodes(self, requests: Sequence[Request]) -> Iterator[tuple[int, Episode]]:
        """Each as it ends, with the place of its request."""


def seed_of(seed: int, epoch: int, prompt: Conversation | int, sample: int) -> int:
    """One reply's. It goes by what the prompt says, and not by its place; only runs of earlier releases give that."""
    name = prompt if isinstance(prompt, int) else prompt.messages
    return int(json_digest([seed, epoch, name, sample])[:15], 16)
