"""Decide whether a run has diverged, and return it to a healthy checkpoint."""

from __future__ import annotations

from minimind_ds.errors import Paused, RunError
from minimind_ds.job.checkpoint import Checkpoint
from minimind_ds.job.divergence import MAX_HIGH_LOSS_STEPS
from minimind_ds.job.outcome import Outcome
from minimind_ds.job.state import RunState
from minimind_ds.rewards.scoring import RewardError
from minimind_ds.train.checkpoint.saver import Saver
from minimind_ds.train.guards.probe import MAX_ROWS, Probe
from minimind_ds.train.logs.journal import Journal

MAX_ROLLBACKS = 3
ADVICE = "Try a lower --lr. If the run is in fp16, --precision bf16 may also help."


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
        bound = guard.lowest_average_loss + guard.margin(guard.lowest_average_loss) / 2
        if not self._probe.is_under(state, guard.steps_to_probe(state.step), bound):
            return False
        self._journal.event(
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
            state = self._go_back(failed, self._load_sound_checkpoint(failed), blames_data=False)
            raise RunError(
                f"the run diverges: {failed.guard.trouble}, after {MAX_ROLLBACKS} rollbacks. It resumes from the "
                f"healthy checkpoint of step {state.step}, with the data that was passed over. {ADVICE}"
            )
        state = self._go_back(failed, self._load_sound_checkpoint(failed), blames_data=True)
        self._journal.warn(
            f"{failed.guard.trouble}: rolling back from step {failed.step} to {state.step}, and passing over "
            f"their data (rollback {state.guard.rollbacks} of {MAX_ROLLBACKS})"
        )
        return state

    def require_sound_ending(self, final: RunState, outcome: Outcome | None) -> None:
        """Go back and raise if the run has ruined its model, bit by bit or in its last steps."""
        if not self._enabled:
            return
        guard = final.guard
        if guard.lowest_average_loss is not None and not self._model_is_sound(final):
            state = self._go_back(final, self._load_sound_checkpoint(final), blames_data=False)
            raise RunError(
                f"the run blew up in its last steps, and the model got worse: on data that it has trained on, the "
                f"{guard.watch.words} is now {guard.watch.far_from(guard.lowest_average_loss)}. No model was written "
                f"or replaced. It resumes from the healthy checkpoint of step {state.step}. {ADVICE}"
            )
        if self._is_ruined(final, outcome):
            best = self._saver.newest(lambda saved: saved.step == final.best_step != final.step)
            self._saver.load(best)
            kept = self._saver.set_aside(final.step)
            state = self._go_back(final, best, blames_data=False, keeps_curves=True)
            raise RunError(
                f"the run has ruined its model: {f'{outcome.describe()}, and ' if outcome else ''}it got worse even on "
                f"the data of its first step. No model was written or replaced; the last weights are in {kept}. "
                f"It resumes from step {state.step}. {ADVICE}"
            )

    def _is_ruined(self, final: RunState, outcome: Outcome | None) -> bool:
        """A model that overfits, or forgets other text, is worse on held-out data alone. A ruined one is on all."""
        guard, first = final.guard, final.guard.first
        if first is None or first.harm is None or (outcome and not outcome.is_worse):
            return False
        noise = 0.0 if outcome else guard.watch.noise(guard.spread, min(final.rows_per_step, MAX_ROWS))
        return not self._probe.is_under(final, [first], first.harm + max(noise, guard.margin(first.harm) / 2))

    def _go_back(
        self, failed: RunState, target: Checkpoint | None, blames_data: bool, keeps_curves: bool = False
    ) -> RunState:
        """`target` has been loaded."""
        earlier = target.state.resumed_with(self._first_state) if target else self._first_state
        state = earlier.after_rollback_from(failed)
        if not blames_data:
            state = state.with_data_restored()
        if state.best_step and not self._saver.has_step(state.best_step):
            state = state.without_best()  # its checkpoint was pruned when one of the abandoned steps did better
        self._saver.save(state, must=False)
        self._saver.remove_after(state.step)
        if not keeps_curves:  # else the report can show what happened, until a resume cuts them back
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
            try:
                if self._model_is_sound(failed):
                    return doubtful
            except (Paused, RewardError):  # with no verdict, keep the work: the guard will judge it again
                return doubtful
        self._saver.load(None)
        return None

    def _model_is_sound(self, state: RunState) -> bool:
        guard, lowest = state.guard, state.guard.lowest_average_loss
        if lowest is None:
            return True
        steps = guard.steps_to_probe(state.step) or list(filter(None, [guard.last_good, guard.at_lowest]))
        noise = guard.watch.noise(guard.spread, min(state.rows_per_step, MAX_ROWS))
        return self._probe.is_under(state, steps, lowest + max(noise, guard.margin(lowest)))
