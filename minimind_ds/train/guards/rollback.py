"""Decide whether a run has diverged, and return it to a healthy checkpoint."""

from __future__ import annotations

from minimind_ds.errors import RunError
from minimind_ds.train.checkpoint.folders import Checkpoint
from minimind_ds.train.checkpoint.saver import Saver
from minimind_ds.train.checkpoint.state import RunState
from minimind_ds.train.guards.divergence import MAX_HIGH_LOSS_STEPS, margin
from minimind_ds.train.guards.probe import Probe
from minimind_ds.train.logs.journal import Journal

MAX_ROLLBACKS = 3
ADVICE = "Try a lower --lr, --precision bf16 in place of fp16, or --accumulation-steps 1 in a new run."


class Rollback:
    """Every rank calls it, with the same state. Unless it is `enabled`, it finds nothing wrong."""

    def __init__(self, saver: Saver, journal: Journal, probe: Probe, first_state: RunState, enabled: bool) -> None:
        self._saver = saver
        self._journal = journal
        self._probe = probe
        self._first_state = first_state
        self._enabled = enabled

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
        # Half the margin, or a loss that creeps up would pass each time, and move the baseline up with it.
        if not self._probe.is_under(state, guard.lowest_average_loss + margin(guard.lowest_average_loss) / 2):
            return False
        self._journal.event("harder data", "the loss is high, but not on earlier data, so the run goes on")
        return True

    def is_due(self, state: RunState) -> bool:
        """Whether the run should roll back now."""
        return self._enabled and state.guard.trouble is not None

    def apply(self, failed: RunState) -> RunState:
        """Load an earlier checkpoint, or the first weights, and return the state to go on from.

        After MAX_ROLLBACKS it still goes back, so that a resume starts from sound weights, and then raises.
        """
        if failed.guard.rollbacks >= MAX_ROLLBACKS:
            state = self._go_back(failed, blames_data=False)
            raise RunError(
                f"the run diverges: {failed.guard.trouble}, after {MAX_ROLLBACKS} rollbacks. It resumes from the "
                f"healthy checkpoint of step {state.step}, with the data that was passed over. {ADVICE}"
            )
        state = self._go_back(failed, blames_data=True)
        self._journal.warn(
            f"{failed.guard.trouble}: rolling back from step {failed.step} to {state.step}, and passing over "
            f"their data (rollback {state.guard.rollbacks} of {MAX_ROLLBACKS})"
        )
        return state

    def require_sound_ending(self, final: RunState) -> None:
        """Go back and raise if the last steps have wrecked the model. No later step is left to show that."""
        if not self._enabled or self._model_is_sound(final):
            return
        state = self._go_back(final, blames_data=False)
        raise RunError(
            "the run blew up in its last steps: on data that it has trained on, the loss is now far above "
            f"{final.guard.lowest_average_loss:.2f}. No model was written or replaced. "
            f"It resumes from the healthy checkpoint of step {state.step}. {ADVICE}"
        )

    def _go_back(self, failed: RunState, blames_data: bool) -> RunState:
        target = self._load_sound_checkpoint(failed)
        earlier = target.state.resumed_with(self._first_state) if target else self._first_state
        state = earlier.after_rollback_from(failed)
        if not blames_data:
            state = state.with_data_restored()
        if not self._saver.has_step(state.best_step or 0):
            state = state.without_best()  # its checkpoint was pruned when one of the abandoned steps did better
        self._saver.save(state, must=False)
        self._saver.remove_after(state.step)
        self._journal.continue_from(state.step)
        return state

    def _load_sound_checkpoint(self, failed: RunState) -> Checkpoint | None:
        """Returns the checkpoint that was loaded, or None for the first weights."""
        # A loss is measured before its step's update, so the last step with a good loss may have made the bad update.
        last_good = failed.guard.last_good
        if earlier := self._saver.newest(lambda saved: saved.guard.healthy and saved.guard.last_good != last_good):
            self._saver.load(earlier)
            return earlier
        if doubtful := self._saver.newest(lambda saved: saved.guard.healthy):
            self._saver.load(doubtful)
            if self._model_is_sound(failed):
                return doubtful
        self._saver.load(None)
        return None

    def _model_is_sound(self, state: RunState) -> bool:
        lowest = state.guard.lowest_average_loss
        return lowest is None or self._probe.is_under(state, lowest + margin(lowest))
