"""What the later stages' defaults go by: the model that they start from. docs/training.md states the rule."""

from __future__ import annotations

from typing import Any, NamedTuple

from minimind_ds.config import auto
from minimind_ds.config.settings import OptimizerName

NOTE, HELD_RATE_NOTE = "pretraining", "held_lr"  # keys among a model folder's notes
PUBLISHED_WIDTH = 576  # SmolLM2-135M's, which the stages' fixed rates suit


class Pretraining(NamedTuple):
    """How a model was trained from random weights. Every model that is made from it passes this on."""

    optimizer: OptimizerName
    lr: float  # the peak


class Base(NamedTuple):
    """`pretraining` is None for another's model, and for one of an earlier release."""

    width: int
    pretraining: Pretraining | None = None
    held_lr: float | None = None  # the rate that its last run ended on, if that never decayed

    @classmethod
    def from_notes(cls, width: int, notes: dict[str, Any]) -> Base:
        return cls(width, Pretraining(**notes[NOTE]) if NOTE in notes else None, notes.get(HELD_RATE_NOTE))

    @property
    def optimizer(self) -> OptimizerName:
        return self.pretraining.optimizer if self.pretraining else "adamw"

    def rate(self, optimizer: OptimizerName, share: float, fixed: float) -> float:
        """A stage's `share` of the pretraining's rate, or else its `fixed` rate, which falls as a model is wider.

        A published model was trained for thousands of tokens a parameter, and bears far less than such a share.
        """
        if self.pretraining is None:
            return fixed * PUBLISHED_WIDTH / self.width
        # The later stages take small steps, which do not bear the higher rate of a large one.
        return share * min(self.pretraining.lr, auto.rate(optimizer, self.width, auto.RATE_STEP_TOKENS))

    def describe(self) -> str:
        if self.pretraining is None:
            return f"a model of hidden size {self.width} whose pretraining is not recorded"
        return f"a model that was pretrained by {self.pretraining.optimizer} at {self.pretraining.lr:g}"
