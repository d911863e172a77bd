"""What a run's model and data turned out to be, once they were opened."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from minimind_ds.config.kinds import Kind
from minimind_ds.model.shape import ModelShape
from minimind_ds.recipe.sizing import Epoch
from minimind_ds.recipe.stages import Base
from minimind_ds.runs.method import Method


@dataclass(frozen=True)
class RunStatistics:
    """A plan without data has no fingerprints."""

    shape: ModelShape
    method: Method
    epoch: Epoch
    kind: Kind = "text"  # of most of the data
    is_all_text: bool = True
    distinct_share: float = 1.0  # of the examples; the others are copies
    base: Base | None = None  # None for random weights
    teacher: ModelShape | None = None
    initializer_range: float | None = None  # that a new model's config.json states
    # These go into `RunConfig` as they are.
    tokenizer: str = ""
    initial_weights: str | None = None
    teacher_digest: str | None = None
    data: str = ""
    data_weights: list[float] = field(default_factory=list)
    held_out: dict[str, list[int]] = field(default_factory=dict)
    valid_fingerprint: str = ""
    code_digest: str = ""
    revisions: dict[str, str] = field(default_factory=dict)  # of the data sets that are on a hub
    earlier_stages: list[dict[str, Any]] = field(default_factory=list)  # of the model that it starts from

    @property
    def is_pretraining_on_text(self) -> bool:
        """Such a run starts from random weights, and has no teacher."""
        return self.base is None and self.is_all_text and self.method.objective.has_perplexity and self.teacher is None
