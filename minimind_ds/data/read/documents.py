"""What reading yields: texts, which are plain strings, conversations, preference pairs and prompts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from minimind_ds.config.kinds import Kind

Message = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    """Messages in the form that chat templates take."""

    messages: list[Message]
    tools: list[Any] | None = None
    untrained: frozenset[int] = frozenset()  # the places in `messages` of replies that are only context

    @property
    def replies(self) -> list[int]:
        """The places of all the assistant's messages."""
        return [place for place, message in enumerate(self.messages) if message["role"] == "assistant"]


@dataclass(frozen=True)
class Pair:
    """Two conversations that begin alike, of which people prefer the first."""

    chosen: Conversation
    rejected: Conversation


@dataclass(frozen=True)
class PromptRecord:
    """A conversation that awaits its reply, with what a reward function is told of it."""

    conversation: Conversation
    as_given: str | list[Message]  # a string, if the record had a plain question
    columns: dict[str, Any]  # the record's other fields
    place: str = ""


Document = str | Conversation | Pair | PromptRecord
KIND_OF: dict[type, Kind] = {str: "text", Conversation: "chat", Pair: "pairs", PromptRecord: "prompts"}


def conversations_of(document: Conversation | Pair | PromptRecord) -> list[Conversation]:
    """Two for a pair, else one."""
    if isinstance(document, Pair):
        return [document.chosen, document.rejected]
    return [document.conversation if isinstance(document, PromptRecord) else document]


def texts_of(document: Document) -> list[str]:
    """The text itself, or each message's content."""
    if isinstance(document, str):
        return [document]
    return [message["content"] for conversation in conversations_of(document) for message in conversation.messages]
