"""How far a run has come, when it ends, and each step's learning rate."""

from __future__ import annotations

from dataclasses import dataclass

from minimind_ds.config.recipe import Recipe
from minimind_ds.data.sample.sampler import Position
from minimind_ds.train.checkpoint.state import RunState


@dataclass(frozen=True)
class Schedule:
    """A recipe, applied to the sizes of one run."""

    recipe: Recipe
    tokens_per_step: int  # positions, on all ranks
    tokens_per_epoch: int  # targets
    steps_per_epoch: int
    stop_at_target: bool = False

    @property
    def total_steps(self) -> int:
        """An estimate, unless the length is in steps."""
        return self.recipe.estimated_steps(self.tokens_per_epoch, self.steps_per_epoch)

    @property
    def peak_rate(self) -> float:
        """The learning rate at the end of the warm-up."""
        return self.recipe.peak_rate(self.tokens_per_step)

    def progress(self, state: RunState) -> float:
        """From 0 to 1."""
        return self.recipe.progress(state.step, state.tokens, self.tokens_per_epoch)

    def rate(self, state: RunState) -> float:
        """For the step after `state`."""
        return self.peak_rate * self.recipe.rate_factor(state.step + 1, self.progress(state))

    def is_over(self, state: RunState) -> bool:
        """Whether no step is left."""
        if self.stop_at_target and state.target_step is not None:
            return True
        if self.recipe.length_unit == "epochs":
            return state.position.epoch >= self.recipe.length
        return self.progress(state) >= 1

    def ends_before(self, state: RunState) -> bool:
        """Whether a run of this length would have ended before it came as far as `state`."""
        if self.recipe.length_unit == "epochs":
            return state.position > Position(self.recipe.length)
        # A run overshoots a length in tokens by less than a step.
        return self.recipe.progress(state.step - 1, state.tokens - self.tokens_per_step, self.tokens_per_epoch) >= 1

    def steps_left(self, state: RunState) -> int:
        """An estimate, like `total_steps`."""
        if self.is_over(state):
            return 0
        return max(1, round(self.total_steps * (1 - self.progress(state))))
