"""The training loop: step, guard, evaluate, log, save. It serves every objective."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from minimind_ds.data.store.token_store import StoreDamaged
from minimind_ds.objectives.objective import LOSS
from minimind_ds.objectives.rewards import RewardError
from minimind_ds.train.checkpoint.saver import Saver
from minimind_ds.train.checkpoint.state import RunState
from minimind_ds.train.evaluation import Evaluation, Evaluator
from minimind_ds.train.guards.rollback import Rollback
from minimind_ds.train.logs.journal import Journal
from minimind_ds.train.schedule import Schedule
from minimind_ds.train.step import Stepper

Ending = Literal["finished", "stopped", "paused"]


@dataclass
class Loop:
    """The one owner of the run's state. Its parts are shown the state, and return results."""

    state: RunState
    stop_after: float
    schedule: Schedule
    stepper: Stepper
    evaluator: Evaluator
    rollback: Rollback
    saver: Saver
    journal: Journal

    def run(self) -> Ending:
        """Train until the run is over, `stop_after` is reached, or a stop is requested."""
        evaluation = self._evaluate_if_due()  # if the previous stop interrupted one
        self.journal.amend(self.state, evaluation)
        must_pause = False
        try:
            while not must_pause and not self.schedule.is_over(self.state) and self.state.step < self.stop_after:
                must_pause = self._advance()
        except (StoreDamaged, RewardError):
            self._save()  # the trouble was found before it changed any weight
            raise
        self._save()
        if not self.schedule.is_over(self.state):
            return "stopped" if self.state.step >= self.stop_after else "paused"
        self.rollback.require_sound_ending(self.state)
        if self.evaluator.is_due(self.state):  # a stop request interrupted the last evaluation
            return "paused"
        self.saver.save_final_model()
        return "finished"

    def _advance(self) -> bool:
        """Take one step, with all that is due after it. True if the run must pause."""
        self.journal.set_step(self.state.step + 1)
        result = self.stepper.run(self.state, self.schedule.rate(self.state), self.saver.is_due(self.state.step + 1))
        if result is None:
            self.journal.set_step(self.state.step)
            return True
        self.state = self.state.after_step(result.step, result.watched, result.skipped)
        self.journal.warn_of_bad_step(self.state, result)
        if self.rollback.is_only_harder_data(self.state):
            self.state = self.state.after_harder_data(result.watched)
        if self.rollback.is_due(self.state):
            self.state = self.rollback.apply(self.state)
            return result.stop_requested
        evaluation = None
        try:
            evaluation = self._evaluate_if_due()
        finally:  # the step counts even if a reward function fails on the held-out prompts
            self.journal.record(self.state, result, evaluation)
        if result.save_requested or self.state.best_step == self.state.step:
            self.saver.save(self.state, must=False)
        return result.stop_requested or self.evaluator.is_due(self.state)

    def _save(self) -> None:
        if self.state.step:
            self.saver.save(self.state, must=True)

    def _evaluate_if_due(self) -> Evaluation | None:
        """An evaluation that a stop request cuts short stays due."""
        evaluation = self.evaluator.run(self.state) if self.evaluator.is_due(self.state) else None
        if evaluation:
            self.state = self.state.after_evaluation(evaluation.figures[LOSS], evaluation.reached_target)
        return evaluation
