"""Where a run stands. It is a checkpoint's state.json."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, ConfigDict

from minimind_ds.data.sample.sampler import Position, RowOrder, Step, skip_past
from minimind_ds.runs.compression import Choice
from minimind_ds.runs.divergence import DivergenceGuard, StepRange
from minimind_ds.runs.run_config import RunConfig


class RunState(BaseModel):
    """Immutable: each method returns the next state. The loop holds the current one, and nothing else does."""

    model_config = ConfigDict(frozen=True)

    config: RunConfig
    step: int = 0
    updates: int = 0  # steps that were not skipped; Adam's bias correction counts these
    tokens: int = 0  # as the sampler counts them: for prompts, the most that their replies could have
    position: Position = Position()
    plan_hash: str = ""  # filled in only when saving
    loss_scaler: dict[str, float] = {}  # filled in only when saving
    compression: Choice | None = None  # filled in only when saving
    int8_on: dict[str, bool] = {}  # what --matmul auto has found, by the device's name; filled in only when saving
    kept_step: int = 0  # the latest step whose checkpoint is kept for good; filled in only when saving
    guard: DivergenceGuard = DivergenceGuard()
    first_loss: float = 0.0  # the watched figure of the first update
    idle_steps: int = 0  # those that the objective says taught nothing
    context: int = 0  # the longer of the first model's context and the longest segment trained; 0 if unknown
    evaluated_step: int = 0
    start_figures: dict[str, float] = {}  # validation ones of the model that the run began with
    latest_figures: dict[str, float] = {}  # those of `evaluated_step`
    best_step: int | None = None  # 0 is the model that the run began with
    best_valid_loss: float | None = None
    target_step: int | None = None  # where --target-perplexity was reached

    def _with(self, **changes: Any) -> RunState:
        return self.model_copy(update=changes)

    def after_step(
        self, step: Step, means: Mapping[str, float], skipped: bool, longest: int, is_idle: bool
    ) -> RunState:
        """A step is `skipped` if its gradient was not finite. `longest` is its longest segment."""
        guard = self.guard.after_step(StepRange(self.step + 1, step.start, step.end), None if skipped else means)
        if self.config.recipe.fragment_length and not step.style.span:  # whole rows have begun
            longest = self.config.max_seq_len
        updates = self.updates if skipped else self.updates + 1
        counts = {"updates": updates, "idle_steps": self.idle_steps + is_idle, "context": max(self.context, longest)}
        first_loss = self.first_loss if self.updates or skipped else guard.watch.signed_metric(means)
        return self._with(guard=guard, first_loss=first_loss, **counts).moved_past(step)

    def moved_past(self, step: Step) -> RunState:
        """Returns the state with only the counts and the position advanced."""
        return self._with(
            step=self.step + 1,
            tokens=self.tokens + (step.planned or step).targets,
            position=skip_past(step.end, self.guard.ranges_to_skip),
        )

    def after_harder_data(self) -> RunState:
        """This step's high loss has proved to be its data's."""
        return self._with(guard=self.guard.after_harder_data())

    def after_evaluation(self, metrics: Mapping[str, float], reached_target: bool, is_worse: bool) -> RunState:
        """Returns the state with this step's validation metrics.

        A model that `is_worse` than the start is never the best.
        """
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        if self.step == 0:
            return self._with(start_figures=finite).without_best()
        state, loss = self._with(evaluated_step=self.step, latest_figures=finite), metrics["loss"]
        if not is_worse and loss < (math.inf if self.best_valid_loss is None else self.best_valid_loss):
            state = state._with(best_step=self.step, best_valid_loss=loss)
        if reached_target and self.target_step is None:
            state = state._with(target_step=self.step)
        return state

    def after_rollback_from(self, failed: RunState) -> RunState:
        """This earlier state, knowing what to pass over."""
        guard = failed.guard.rolled_back_to(self.guard)
        state = self._with(
            guard=guard, position=skip_past(self.position, guard.ranges_to_skip), start_figures=failed.start_figures
        )
        return state.without_best() if state.best_step is None else state

    def with_data_restored(self) -> RunState:
        """When the data was not to blame, all that was passed over is trained on, and first."""
        guard, position = self.guard.with_data_restored(self.position)
        return self._with(guard=guard, position=position)

    def without_best(self) -> RunState:
        """For when the best step's checkpoint is gone, or its loss no longer compares. Then the start is the best."""
        loss = self.start_figures.get("loss")
        return self._with(best_step=None if loss is None else 0, best_valid_loss=loss)

    def for_checkpoint(
        self, plan_hash: str, loss_scaler: dict[str, float], compression: Choice, int8_on: dict[str, bool]
    ) -> RunState:
        """Returns the state with what only a resume needs."""
        every = self.config.settings.keep_every
        state = self._with(kept_step=self.step) if every and self.step % every == 0 else self
        return state._with(plan_hash=plan_hash, loss_scaler=loss_scaler, compression=compression, int8_on=int8_on)

    def for_a_branch(self) -> RunState:
        """A branch has none of the trunk's earlier checkpoints, and keeps only what its own flags say."""
        state = self._with(kept_step=0)
        return state if self.best_step == self.step else state.without_best()

    def describe_changes(self, now: RunConfig) -> list[str]:
        """What `resumed_with` would change, in words."""
        then = self.config
        changes = now.recipe_changes(then)
        if self.guard.passed_over and self._may_cure_divergence(now):
            changes.append("the data that rollbacks passed over is trained on after all")
        if (again := now.recipe.second_warmup) and again != then.recipe.second_warmup:
            changes.append(f"the learning rate had fallen, so it warms up again over {again.steps} steps")
        if now.recipe.fragment_length and now.recipe.early_tokens != then.recipe.early_tokens:
            changes.append("fragments end at another step, so in this epoch some text may come twice, and some not")
        if now.valid_fingerprint != then.valid_fingerprint:
            changes.append("other validation data, so the best loss starts anew")
        if now.has_edited_code(then):
            changes.append("a reward or a tool has changed, so the best reward starts anew")
        return changes

    def resumed_with(self, first: RunState, sampler: RowOrder) -> RunState:
        """This saved state under today's config, which the state before step 1 has."""
        now, then = first.config, self.config
        state = self._with(config=now, context=self.context or first.context)
        if not now.has_rows_of(then):
            # Starting the epoch again would take the run past its length, so it goes on as far into the new order.
            state = state._with(position=sampler.position_after(self.tokens), guard=self.guard.without_places())
        if now.recipe_changes(then):
            state = state._with(guard=state.guard.after_new_recipe())
        if self._may_cure_divergence(now):
            state = state.with_data_restored()
        if first.guard.watch != self.guard.watch or now.has_edited_code(then):
            state = state._with(guard=state.guard.watching_anew(first.guard.watch))
        if now.valid_fingerprint != then.valid_fingerprint or now.has_edited_code(then):
            state = state._with(start_figures={}, latest_figures={}).without_best()
        return state

    def _may_cure_divergence(self, now: RunConfig) -> bool:
        """Whether the recipe or the step size changes. A mere new length does not count."""
        then = self.config
        same_length = replace(now.recipe, length=then.recipe.length, length_unit=then.recipe.length_unit)
        return bool(same_length.changes_from(then.recipe)) or now.rows_per_step != then.rows_per_step
