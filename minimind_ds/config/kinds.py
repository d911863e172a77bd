"""The kinds of data, and the defaults that go with each. `data/sample/examples.py` has how each is read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from minimind_ds.config.settings import OptimizerName

Kind = Literal["text", "chat"]


@dataclass(frozen=True)
class DataKind:
    """What differs between the kinds, outside of reading."""

    examples_name: str  # what its examples are called, in the plural
    uses_chat_template: bool  # then only some tokens are targets, and the store has a mask of them
    max_seq_len: int
    optimizer: OptimizerName
    rates: dict[OptimizerName, float]


KINDS: dict[Kind, DataKind] = {
    "text": DataKind(
        examples_name="documents",
        uses_chat_template=False,
        max_seq_len=512,
        optimizer="muon",
        rates={"muon": 3e-3, "adamw": 1e-3},
    ),
    "chat": DataKind(
        examples_name="conversations",
        uses_chat_template=True,
        max_seq_len=1024,
        optimizer="adamw",
        rates={"muon": 1e-4, "adamw": 1e-4},
    ),
}
