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
    description: str  # what a file of them holds
    documents_each: int = 1  # in a store, for one example
    # Without --valid, one example in so many is held out, up to a number.
    held_out_one_in: int = 50
    max_held_out: int = 1000


KINDS: dict[Kind, DataKind] = {
    "text": DataKind(
        examples_name="documents",
        uses_chat_template=False,
        max_seq_len=512,
        description="text",
    ),
    "chat": DataKind(
        examples_name="conversations",
        uses_chat_template=True,
        max_seq_len=1024,
        description="conversations",
    ),
    "pairs": DataKind(
        examples_name="pairs",
        uses_chat_template=True,
        max_seq_len=2048,
        description="preference pairs",
        documents_each=2,
    ),
    "prompts": DataKind(
        examples_name="prompts",
        uses_chat_template=True,
        max_seq_len=1024,
        description="prompts",
        held_out_one_in=20,
        max_held_out=128,  # each costs a group of replies at every evaluation
    ),
}
