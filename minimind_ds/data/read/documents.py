"""What reading yields: texts, which are plain strings, and conversations."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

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


Document = str | Conversation


def texts_of(document: Document) -> list[str]:
    """The text itself, or each message's content."""
    if isinstance(document, str):
        return [document]
    return [message["content"] for message in document.messages]
