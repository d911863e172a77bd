"""The stages of a model's training, and the defaults that suit each. docs/training.md has them as a table."""

from __future__ import annotations

from dataclasses import dataclass

from minimind_ds.config.kinds import Kind
from minimind_ds.config.settings import JobSettings, OptimizerName


@dataclass(frozen=True)
class Stage:
    """What a run gets unless a flag, the JSON or a checkpoint says otherwise."""

    name: str
    optimizer: OptimizerName
    rates: dict[OptimizerName, float]
    warmup_shares: dict[OptimizerName, float]
    # A default length is repeated until it has this many steps, or `max_epochs`.
    min_steps: int = 1
    max_epochs: int = 1


PRETRAINING = Stage(
    name="pretraining",
    optimizer="muon",
    rates={"muon": 3e-3, "adamw": 1e-3},  # for --recipe-version 1; else auto.py has them
    warmup_shares={"muon": 0.02, "adamw": 0.1},
)
CONTINUED_PRETRAINING = Stage(
    name="continued pretraining",
    optimizer="muon",
    rates={"muon": 3e-4, "adamw": 1e-4},
    warmup_shares={"muon": 0.1, "adamw": 0.1},
)
FINE_TUNING = Stage(
    name="fine-tuning",
    optimizer="adamw",
    rates={"muon": 1e-4, "adamw": 1e-4},
    warmup_shares={"muon": 0.02, "adamw": 0.1},
    min_steps=40,
    max_epochs=8,
)


def stage_of(kind: Kind, from_model: bool, settings: JobSettings) -> Stage:
    """`from_model` is whether the run starts from trained weights."""
    if kind == "chat":
        return FINE_TUNING
    return CONTINUED_PRETRAINING if from_model and settings.recipe_version != 1 else PRETRAINING
