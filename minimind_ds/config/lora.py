"""Which projections get LoRA adapters, and how large those are."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

Projection = Literal["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
PROJECTIONS: tuple[Projection, ...] = get_args(Projection)
ATTENTION_PROJECTIONS = PROJECTIONS[:4]


@dataclass(frozen=True)
class Lora:
    """The first three fields are those of PEFT's adapter_config.json."""

    rank: int
    alpha: float
    targets: tuple[Projection, ...] = PROJECTIONS
    trains_embeddings: bool = False  # and the head, in full. New tokens need that

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def __str__(self) -> str:
        targets = "all projections" if self.targets == PROJECTIONS else " ".join(self.targets)
        embeddings = ", and the embeddings" if self.trains_embeddings else ""
        return f"rank {self.rank}, alpha {self.alpha:g}, on {targets}{embeddings}"
