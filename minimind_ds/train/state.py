"""Where a run stands. It is a checkpoint's state.json."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel

from minimind_ds.config.recipe import Recipe
from minimind_ds.data.sampler import Position
from minimind_ds.train.divergence import DivergenceGuard


class RunState(BaseModel):
    # What must not change when the run is resumed.
    identity: dict[str, Any]
    recipe: Recipe
    rows_per_step: int
    step: int = 0
    updates: int = 0  # steps that were not skipped; Adam's bias correction counts these
    tokens: int = 0
    position: Position = Position()
    plan_hash: str = ""
    loss_scaler: dict[str, float] = {}
    guard: DivergenceGuard = DivergenceGuard()
    valid_fingerprint: str = ""
    evaluated_step: int = 0
    best_step: int | None = None
    best_valid_loss: float | None = None
    target_step: int | None = None
