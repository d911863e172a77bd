"""Where a run stands. It is a checkpoint's state.json."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, ConfigDict

from minimind_ds.config.recipe import Recipe
from minimind_ds.data.sample.sampler import Position, Step, skip_past
from minimind_ds.train.checkpoint.identity import RunIdentity
from minimind_ds.train.guards.divergence import DivergenceGuard, StepRange


class RunState(BaseModel):
    """Immutable: each method returns the next state. The loop holds the current one, and nothing else does."""

    model_config = ConfigDict(frozen=True)

    identity: RunIdentity
    recipe: Recipe
    rows_per_step: int
    step: int = 0
    updates: int = 0  # steps that were not skipped; Adam's bias correction counts these
    tokens: int = 0  # as the sampler counts them: for prompts, the most that their replies could have
    position: Position = Position()
    plan_hash: str = ""  # filled in only when saving
    loss_scaler: dict[str, float] = {}  # filled in only when saving
    guard: DivergenceGuard = DivergenceGuard()
    valid_fingerprint: str = ""
    evaluated_step: int = 0
    best_step: int | None = None
    best_valid_loss: float | None = None
    target_step: int | None = None  # where --target-perplexity was reached

    def _with(self, **changes: Any) -> RunState:
        return self.model_copy(update=changes)

    def after_step(self, step: Step, loss: float, skipped: str | None) -> RunState:
        """`skipped` says why no weight changed: "non_finite" or "loss_scale"."""
        if skipped == "loss_scale":
            guard = self.guard.after_loss_scale_skip()
        else:
            guard = self.guard.after_step(StepRange(self.step + 1, step.start, step.end), None if skipped else loss)
        return self._with(
            step=self.step + 1,
            updates=self.updates if skipped else self.updates + 1,
            tokens=self.tokens + (step.planned or step).targets,
            position=skip_past(step.end, guard.ranges_to_skip),
            guard=guard,
        )

    def after_harder_data(self, loss: float) -> RunState:
        """This step's high `loss` has proved to be its data's."""
        return self._with(guard=self.guard.after_harder_data(loss))

    def after_evaluation(self, loss: float, reached_target: bool) -> RunState:
        """With this step's held-out loss."""
        state = self._with(evaluated_step=self.step)
        if loss < (math.inf if self.best_valid_loss is None else self.best_valid_loss):
            state = state._with(best_step=self.step, best_valid_loss=loss)
        if reached_target and self.target_step is None:
            state = state._with(target_step=self.step)
        return state

    def after_rollback_from(self, failed: RunState) -> RunState:
        """This earlier state, knowing what to pass over."""
        guard = failed.guard.rolled_back_to(self.guard)
        return self._with(guard=guard, position=skip_past(self.position, guard.ranges_to_skip))

    def with_data_restored(self) -> RunState:
        """For when the data was not to blame: all that was passed over is trained on, and first."""
        guard, position = self.guard.with_data_restored(self.position)
        return self._with(guard=guard, position=position)

    def without_best(self) -> RunState:
        """For when the best step's checkpoint is gone, or its loss no longer compares."""
        return self._with(best_step=None, best_valid_loss=None)

    def for_checkpoint(self, plan_hash: str, loss_scaler: dict[str, float]) -> RunState:
        """With what only a resume needs."""
        return self._with(plan_hash=plan_hash, loss_scaler=loss_scaler)

    def describe_changes(self, current: RunState) -> list[str]:
        """What `resumed_with` would change, in words."""
        changes = self._recipe_changes(current)
        if self.guard.passed_over and self._recipe_or_batch_changed(current):
            changes.append("the data that rollbacks passed over is trained on after all")
        if (again := current.recipe.second_warmup) and again != self.recipe.second_warmup:
            changes.append(f"the rate had fallen, so it warms up again over {again.steps} steps")
        if current.valid_fingerprint != self.valid_fingerprint:
            changes.append("other held-out data, so the best loss starts anew")
        return changes

    def resumed_with(self, current: RunState) -> RunState:
        """This saved state under today's recipe, step size and held-out data, which `current` has."""
        state = self._with(
            recipe=current.recipe, rows_per_step=current.rows_per_step, valid_fingerprint=current.valid_fingerprint
        )
        if self._recipe_changes(current):
            state = state._with(guard=self.guard.after_new_recipe())
        if self._recipe_or_batch_changed(current):
            state = state.with_data_restored()
        if current.valid_fingerprint != self.valid_fingerprint:
            state = state.without_best()
        return state

    def _recipe_or_batch_changed(self, current: RunState) -> bool:
        """Whether anything changes that could cure a divergence. A mere new length does not."""
        same_length = replace(current.recipe, length=self.recipe.length, length_unit=self.recipe.length_unit)
        return bool(same_length.changes_from(self.recipe)) or current.rows_per_step != self.rows_per_step

    def _recipe_changes(self, current: RunState) -> list[str]:
        changes = current.recipe.changes_from(self.recipe)
        if current.rows_per_step != self.rows_per_step:
            changes.append(f"rows a step {self.rows_per_step} -> {current.rows_per_step}")
        return changes
