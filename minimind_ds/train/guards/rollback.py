"""Return a diverging run to a healthy checkpoint."""

from __future__ import annotations

from minimind_ds.errors import RunError
from minimind_ds.train.checkpoint.folders import Checkpoint
from minimind_ds.train.checkpoint.saver import Saver
from minimind_ds.train.checkpoint.state import RunState
from minimind_ds.train.logs.journal import Journal

MAX_ROLLBACKS = 3
ADVICE = "Try a lower --lr, --precision bf16 in place of fp16, or --accumulation-steps 1 in a new run."


class Rollback:
    """Every rank calls it, with the same state."""

    def __init__(self, saver: Saver, journal: Journal, first_state: RunState) -> None:
        self._saver = saver
        self._journal = journal
        self._first_state = first_state

    def apply(self, failed: RunState) -> RunState:
        """Load an earlier checkpoint, or the first weights, and return the state to go on from.

        After MAX_ROLLBACKS it still goes back, so that a resume starts from sound weights, and then raises.
        """
        target = self._target(failed)
        earlier = target.state.under(self._first_state) if target else self._first_state
        state = earlier.after_rollback_from(failed)
        if not self._saver.has_step(state.best_step or 0):
            state = state.without_best()  # its checkpoint was pruned when one of the abandoned steps did better
        self._saver.load(target)
        self._saver.save(state, must=False)
        self._saver.remove_after(state.step)

        gives_up = state.guard.rollbacks > MAX_ROLLBACKS
        if not gives_up:
            self._journal.warn(
                f"{failed.guard.trouble}: rolling back from step {failed.step} to {state.step}, and passing over "
                f"their data (rollback {state.guard.rollbacks} of {MAX_ROLLBACKS})"
            )
        self._journal.continue_from(state.step)
        if gives_up:
            raise RunError(
                f"the run diverges: {failed.guard.trouble}, after {MAX_ROLLBACKS} rollbacks. "
                f"It resumes from the healthy checkpoint of step {state.step}. {ADVICE}"
            )
        return state

    def _target(self, failed: RunState) -> Checkpoint | None:
        # The last step with a good loss may have made the bad update, and its checkpoint would hold that update.
        # So that checkpoint is the second choice.
        doubtful = failed.guard.last_good.step if failed.guard.last_good else None
        first_choice = self._saver.newest(lambda saved: saved.guard.healthy and saved.step != doubtful)
        return first_choice or self._saver.newest(lambda saved: saved.guard.healthy)
