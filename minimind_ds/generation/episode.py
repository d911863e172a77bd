"""An episode is a prompt and all that follows it: the model's turns, and the tools' results. Needs no torch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from minimind_ds.data.read.documents import Conversation, Message
from minimind_ds.files import json_digest
from minimind_ds.tools.calls import Call
from minimind_ds.tools.functions import Result
from minimind_ds.tools.toolbox import result_messages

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
    is_cut: bool = False  # by a limit on tokens or turns, or by a server's filter, so that it has no last word
    tool_calls: int = 0
    tool_errors: int = 0
    # If it was chosen among labels: its `confidence` or, where that is not calibrated, its `raw_score`.
    certainty: dict[str, float] = field(default_factory=dict)
    failure: str | None = None  # why there is no reply
    is_refused: bool = False  # whether a server failed or refused, which it may be doing to every prompt

    def add_results(self, calls: Sequence[Call], results: Sequence[Result]) -> None:
        """Adds the tools' results to the episode's messages and to its counts."""
        self.messages += result_messages(calls, results)
        self.tool_calls += len(calls)
        self.tool_errors += sum(result.is_error for result in results)

    @property
    def has_only_reasoning(self) -> bool:
        """Whether its last turn thought, and then said nothing."""
        last = self.messages[-1]
        return bool(last.get("reasoning_content")) and not last["content"].strip() and not last.get("tool_calls")

    @property
    def turns(self) -> int:
        """Counts the model's turns."""
        return sum(message["role"] == "assistant" for message in self.messages)


class Backend(Protocol):
    """A model on this machine, or behind a server."""

    def episodes(self, requests: Sequence[Request]) -> Iterator[tuple[int, Episode]]:
        """Each as it ends, with the place of its request."""


def seed_of(seed: int, epoch: int, prompt: Conversation, sample: int) -> int:
    """One reply's. It goes by what the prompt says, and not by its place."""
    return int(json_digest([seed, epoch, prompt.messages, sample])[:15], 16)
