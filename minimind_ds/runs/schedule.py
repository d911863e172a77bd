"""How far a run has come, when it ends, and each step's learning rate."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from minimind_ds.data.sample.sampler import Position, RowOrder
from minimind_ds.recipe.recipe import MAX_WARMUP_STEPS, Recipe, SecondWarmUp
from minimind_ds.runs.state import RunState

MAX_JUMP = 0.1  # of the peak rate
SECOND_WARMUP_SHARE = 0.1  # of the steps that are left
CURVE = ("length", "length_unit", "schedule", "decay_share", "cosine_floor", "warmup_steps")  # fields of the recipe
MAX_COUNTED_STEPS = 2000
MAX_COUNTED_TARGETS = 50_000_000


@dataclass(frozen=True)
class Schedule:
    """A recipe, applied to the sizes of one run."""

    recipe: Recipe
    tokens_per_step: int  # positions, on all ranks
    tokens_per_epoch: int  # targets
    steps_per_epoch: int
    epochs_end: bool = True  # false for a mixture
    stop_at_target: bool = False

    @property
    def total_steps(self) -> int:
        """An estimate, unless the length is in steps."""
        return math.ceil(self.recipe.duration.to("steps", self.tokens_per_epoch, self.steps_per_epoch))

    @property
    def total_targets(self) -> float:
        """An estimate, if the length is in steps."""
        return self.recipe.duration.to("tokens", self.tokens_per_epoch, self.steps_per_epoch)

    @property
    def peak_rate(self) -> float:
        """The learning rate at the end of the warm-up."""
        return self.recipe.peak_rate(self.tokens_per_step)

    def progress(self, state: RunState) -> float:
        """It goes from 0 to 1."""
        return self._progress_after(state.step, state.tokens)

    def _progress_after(self, steps: int, tokens: int) -> float:
        return steps / self.total_steps if self.recipe.length_unit == "steps" else tokens / self.total_targets

    def rate(self, state: RunState, loss: float = math.inf) -> float:
        """For the step after `state`, which has that loss. A run that began with much to learn keeps its full rate."""
        return self.peak_rate * self._factor(state) * self.recipe.need(max(loss, state.first_loss))

    def is_over(self, state: RunState) -> bool:
        """Whether no step is left."""
        if self.stop_at_target and state.target_step is not None:
            return True
        if self._ends_with_an_epoch:
            return state.position.epoch >= self.recipe.length
        # Data that a rollback passed over adds no tokens, but its epoch is over all the same.
        is_past = self.recipe.length_unit == "epochs" and state.position.epoch >= self.recipe.length
        return is_past or self.progress(state) >= 1

    @property
    def _ends_with_an_epoch(self) -> bool:
        return self.recipe.length_unit == "epochs" and self.epochs_end and self.recipe.length % 1 == 0

    def going_on_from(self, saved: RunState) -> Schedule:
        """A new length or schedule must not make the rate jump after `saved`. It climbs, or falls, from where it is."""
        before = saved.config.recipe
        was = replace(self, recipe=before)._factor(saved)
        has_same_curve = all(getattr(before, name) == getattr(self.recipe, name) for name in CURVE)
        new = self._with(decay_gain=before.decay_gain if has_same_curve else 1.0)
        now, floor = new._factor(saved), new.recipe.floor
        if has_same_curve or new.is_over(saved):
            return new
        if floor < now < was:
            return new._with(decay_gain=(was - floor) / (now - floor))
        if now <= was + MAX_JUMP:
            return new
        steps = min(MAX_WARMUP_STEPS, max(1, round(self.steps_left(saved) * SECOND_WARMUP_SHARE)))
        return new._with(second_warmup=SecondWarmUp(saved.step, steps, was))

    def _with(self, **changes: Any) -> Schedule:
        return replace(self, recipe=replace(self.recipe, **changes))

    def _factor(self, state: RunState) -> float:
        return self.recipe.rate_factor(state.step + 1, self.progress(state), self.total_steps)

    def highest_rate_after(self, steps_done: int) -> float:
        """Below the peak if the decay begins before a warm-up has ended, or has begun already."""
        total = self.total_steps
        steps = range(steps_done + 1, max(total, steps_done + 1) + 1)
        # The curve is highest where a warm-up ends, so a long run need not be gone through.
        some = steps[: max(MAX_WARMUP_STEPS, self.recipe.warmup_steps) + 1]
        return self.peak_rate * max(self.recipe.rate_factor(step, (step - 1) / total, total) for step in some)

    def warmup_warning(self) -> str | None:
        """For a run that ends before its warm-up does."""
        if self.recipe.warmup_steps < max(2, self.total_steps):
            return None
        return (
            f"the warm-up of {self.recipe.warmup_steps:,} steps outlasts the run's {self.total_steps:,}, so the "
            f"learning rate reaches only {self.highest_rate_after(0):.2g} and never decays. Lower --warmup-steps."
        )

    def would_end_badly_at(self, state: RunState) -> bool:
        """Whether a new length, which leaves no step after `state`, cuts off what the end of a run is for."""
        if self._ends_with_an_epoch:
            is_past = state.position > Position(int(self.recipe.length))
        else:  # a run overshoots a length in tokens by less than a step
            is_past = self._progress_after(state.step - 1, state.tokens - self.tokens_per_step) >= 1
        before = state.config.recipe
        has_an_ending = before.schedule != "constant" or before.average_weights or state.tokens <= before.early_tokens
        return is_past or (has_an_ending and not replace(self, recipe=before).is_over(state))

    def steps_left(self, state: RunState) -> int:
        """An estimate, like `total_steps`."""
        if self.is_over(state):
            return 0
        return max(1, round(self.total_steps * (1 - self.progress(state))))

    def last_step(self, state: RunState, sampler: RowOrder) -> int:
        """Counted by planning the steps that are left, where those are few enough. Else an estimate."""
        if self.recipe.length_unit == "steps":
            return self.total_steps
        if self.steps_left(state) > MAX_COUNTED_STEPS or self.total_targets - state.tokens > MAX_COUNTED_TARGETS:
            return state.step + self.steps_left(state)
        steps = sampler.steps(state.position, state.config.rows_per_step, state.guard.ranges_to_skip)
        while not self.is_over(state):
            state = state.moved_past(next(steps))
        return state.step
