"""The kinds of data, and the defaults that go with each. `data/sample` has how each is read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Kind = Literal["text", "chat", "pairs", "prompts"]


@dataclass(frozen=True)
class DataKind:
    """What differs between the kinds, outside of reading."""

    examples_name: str  # what its examples are called, in the plural
    uses_chat_template: bool  # then only some tokens are targets, and the store has a mask of them
    max_seq_len: int
    documents_each: int = 1  # in a store, for one example


KINDS: dict[Kind, DataKind] = {
    "text": DataKind(
        examples_name="documents",
        uses_chat_template=False,
        max_seq_len=512,
    ),
    "chat": DataKind(
        examples_name="conversations",
        uses_chat_template=True,
        max_seq_len=1024,
    ),
    "pairs": DataKind(
        examples_name="pairs",
        uses_chat_template=True,
        max_seq_len=2048,
        documents_each=2,
    ),
    "prompts": DataKind(
        examples_name="prompts",
        uses_chat_template=True,
        max_seq_len=1024,
    ),
}
