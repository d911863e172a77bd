"""Decide whether a run has diverged, and return it to a healthy checkpoint."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from minimind_ds.config.precision import Precision
from minimind_ds.data.sample.examples import Readable
from minimind_ds.data.sample.packing import each_piece
from minimind_ds.data.sample.sampler import Position, RowOrder, Step
from minimind_ds.errors import BadWeights, Paused
from minimind_ds.evaluation.validation import mean_sums
from minimind_ds.objectives.objective import Objective, Policy
from minimind_ds.rewards.scoring import RewardError
from minimind_ds.runs.checkpoint import Checkpoint
from minimind_ds.runs.divergence import MAX_HIGH_LOSS_STEPS, StepRange
from minimind_ds.runs.spec import RunSpec
from minimind_ds.runs.state import RunState
from minimind_ds.runtime import device as devices
from minimind_ds.runtime.cluster import Cluster
from minimind_ds.train.checkpoint.saver import Saver
from minimind_ds.train.logs.logger import RunLogger
from minimind_ds.train.memory import MemoryGuard

MAX_ROWS = 64


@dataclass(frozen=True)
class Probe:
    """Tries the model on earlier steps' rows. If it still does well there, new data is harder; else it is damaged."""

    sampler: RowOrder
    objective: Objective
    model_copy: Policy
    precision: Precision
    memory: MemoryGuard
    cluster: Cluster

    def rises(self, state: RunState, steps: Sequence[StepRange]) -> list[float]:
        """Returns, for each of those earlier steps, how much worse the watched metric is on its rows now."""
        model, guard, rises = self.model_copy(), state.guard, []
        micro_batch_size = self.memory.size.micro_batch_size
        try:
            for earlier in steps:
                step = self._checked_step(earlier.start, earlier.end)
                step = replace(step, steps_done=earlier.step - 1)  # a reward may change with the run's progress
                means = mean_sums(model, self.objective, [step], self.cluster, micro_batch_size, self.precision)
                rises.append(guard.watch.signed_metric(means) - guard.earlier_harm(earlier))
            return rises
        finally:
            del model
            devices.release_memory(self.cluster.device)

    def _checked_step(self, start: Position, end: Position) -> Step:
        """Reading checks the store. If one rank finds damage, all must raise together."""
        with self.cluster.failing_together():
            step = self.sampler.step(start, MAX_ROWS, end)
            if isinstance(step.examples, Readable):
                for piece in each_piece(step.pieces):
                    step.examples.read(piece)
        return step


MAX_ROLLBACKS = 3
ADVICE = "Try a lower --lr. If the run is in fp16, --precision bf16 may also help."


class Rollback:
    """Every rank calls it, with the same state. Under --no-divergence-guard it finds nothing wrong."""

    def __init__(self, saver: Saver, logger: RunLogger, probe: Probe, spec: RunSpec) -> None:
        self._saver = saver
        self._logger = logger
        self._probe = probe
        self._spec = spec
        self._enabled = spec.config.settings.divergence_guard

    def is_only_harder_data(self, state: RunState) -> bool:
        """Whether the latest step's high loss, if it had one, came from its data and not from the model."""
        guard = state.guard
        if not guard.high_loss or guard.high_loss[-1].step != state.step or guard.lowest_average_loss is None:
            return False
        if not self._enabled:
            return True
        # Probe on the first high loss, before the new data makes the model forget the old; and before a rollback.
        if len(guard.high_loss) not in (1, MAX_HIGH_LOSS_STEPS):
            return False
        # Half the margin on all probes, or a loss that creeps up would pass each time and move the baseline with it.
        rises = self._probe.rises(state, guard.steps_to_probe(state.step))
        if not rises or not all(rise <= guard.margin(guard.lowest_average_loss) / 2 for rise in rises):
            return False
        self._logger.event(
            "harder data", f"the {guard.watch.words} is poor, but not on earlier data, so the run goes on"
        )
        return True

    def is_due(self, state: RunState) -> bool:
        """Whether the run should roll back now."""
        return self._enabled and state.guard.trouble is not None

    def apply(self, failed: RunState) -> RunState:
        """Load an earlier checkpoint, or the first weights, and return the state to go on from.

        After MAX_ROLLBACKS it still goes back, so that a resume starts from sound weights, and then raises.
        """
        if failed.guard.rollbacks >= MAX_ROLLBACKS:
            trouble = f"{failed.guard.trouble}, after {MAX_ROLLBACKS} rollbacks"
            raise BadWeights(f"the run diverges: {trouble}. {self.give_up(failed)}")
        state, _ = self._go_back(failed, self._load_sound_checkpoint(failed), blames_data=True)
        self._logger.continue_from(state.step)
        self._logger.warn(
            f"{failed.guard.trouble}: rolling back from step {failed.step} to {state.step}, and passing over "
            f"their data (rollback {state.guard.rollbacks} of {MAX_ROLLBACKS})"
        )
        return state

    def give_up(self, failed: RunState, to_best: bool = False) -> str:
        """Make a sound checkpoint the newest, so that a resume starts there. Returns what the user should know.

        The curves stay as they are, for the report to show what happened.
        """
        if to_best:
            target = self._saver.newest(lambda saved: saved.step == failed.best_step != failed.step)
            self._saver.load(target)
        else:
            target = self._load_sound_checkpoint(failed)
        state, set_aside = self._go_back(failed, target, blames_data=False)
        kept = f"; the latest weights that were saved are in {set_aside[0]}" if set_aside else ""
        return (
            f"No model was written or replaced{kept}. It resumes from the healthy checkpoint of step {state.step}, "
            f"with any data that was passed over. {ADVICE}"
        )

    def is_worse_than_at_first(self, state: RunState, allows_for_noise: bool) -> bool:
        """Whether the model is now far worse on the rows of the run's first step."""
        guard, first = state.guard, state.guard.first
        if first is None or first.signed_metric is None:
            return False
        (rise,) = self._probe.rises(state, [first])
        return not rise <= max(self._noise(state) if allows_for_noise else 0.0, guard.margin(first.signed_metric) / 2)

    def model_is_sound(self, state: RunState) -> bool:
        """Whether the engine's model still does about as well as it did on the rows of any good step."""
        guard, lowest = state.guard, state.guard.lowest_average_loss
        if lowest is None:
            return True
        steps = guard.steps_to_probe(state.step) or list(filter(None, [guard.last_good, guard.at_lowest]))
        return any(rise <= max(self._noise(state), guard.margin(lowest)) for rise in self._probe.rises(state, steps))

    def _noise(self, state: RunState) -> float:
        return state.guard.watch.noise(state.guard.spread, min(state.config.rows_per_step, MAX_ROWS))

    def _go_back(self, failed: RunState, target: Checkpoint | None, blames_data: bool) -> tuple[RunState, list[Path]]:
        """`target` has been loaded. Returns the state to go on from, and where the later checkpoints are now."""
        earlier = self._spec.going_on_from(target.state) if target else self._spec.first_state
        state = earlier.after_rollback_from(failed)
        if not blames_data:
            state = state.with_data_restored()
        if state.best_step and not self._saver.has_step(state.best_step):
            state = state.without_best()  # its checkpoint was pruned when one of the abandoned steps did better
        set_aside = self._saver.set_aside_after(state.step)
        self._saver.save(state, must=False)
        return state, set_aside

    def _load_sound_checkpoint(self, failed: RunState) -> Checkpoint | None:
        """Returns the checkpoint that was loaded, or None for the first weights."""
        # A loss is measured before its step's update, so the last step with a good loss may have made the bad update.
        last_good = failed.guard.last_good
        if earlier := self._saver.newest(lambda saved: saved.guard.healthy and saved.guard.last_good != last_good):
            self._saver.load(earlier)
            return earlier
        if doubtful := self._saver.newest(lambda saved: saved.guard.healthy):
            self._saver.load(doubtful)
            try:
                if self.model_is_sound(failed):
                    return doubtful
            except (Paused, RewardError):  # with no verdict, keep the work: the guard will judge it again
                return doubtful
        self._saver.load(None)
        return None
