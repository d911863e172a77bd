"""The training loop: step, guard, evaluate, log, save. It serves every objective."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from minimind_ds.data.store.token_store import StoreDamaged
from minimind_ds.errors import Paused
from minimind_ds.rewards.scoring import RewardError
from minimind_ds.runs.schedule import Schedule
from minimind_ds.runs.state import RunState
from minimind_ds.train.checkpoint.saver import Saver
from minimind_ds.train.evaluator import Evaluation, Evaluator
from minimind_ds.train.guards.rollback import Rollback
from minimind_ds.train.guards.verdict import Judge, Verdict
from minimind_ds.train.logs.logger import RunLogger
from minimind_ds.train.step import Stepper, StepResult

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
    judge: Judge
    saver: Saver
    logger: RunLogger
    verdict: Verdict | None = None  # once it has finished

    def run(self) -> Ending:
        """Train until the run is over, `stop_after` is reached, or a stop is requested."""
        try:
            self._catch_up()
            while not self.schedule.is_over(self.state) and self.state.step < self.stop_after:
                if self._advance().stop_requested:
                    break
        except Paused:  # whatever it cut short has changed no weight, and stays due
            self.logger.set_step(self.state.step)
        except (StoreDamaged, RewardError):
            self._save()  # the trouble was found before it changed any weight
            raise
        self._save()
        if not self.schedule.is_over(self.state):
            return "stopped" if self.state.step >= self.stop_after else "paused"
        if self.evaluator.is_due(self.state):
            return "paused"
        try:
            self.verdict = self.judge.verdict(self.state)
        except Paused:
            return "paused"
        self.saver.save_final_model(self.state, self.verdict.step, self.verdict.model_notes)
        return "finished"

    def _catch_up(self) -> None:
        """Do what is due before the next step: the start's evaluation, or whatever the previous stop interrupted."""
        self.logger.amend(self.state, self._review())
        if self.rollback.is_due(self.state):
            self.state = self.rollback.apply(self.state)

    def _advance(self) -> StepResult:
        """Take one step, with all that is due after it."""
        self.logger.set_step(self.state.step + 1)
        result = self.stepper.run(self.state, self.schedule, self.saver.is_due(self.state.step + 1))
        is_idle = self.evaluator.objective.step_warning(result.means) is not None
        self.state = self.state.after_step(
            result.step, result.means, result.is_skipped, result.longest_segment, is_idle
        )
        self.logger.warn_of_bad_step(self.state, result)
        evaluation = None
        try:
            evaluation = self._review()
        finally:  # the step counts even if a stop request or a failing reward function interrupts that
            self.logger.record(self.state, result, evaluation)
        if self.rollback.is_due(self.state):
            self.state = self.rollback.apply(self.state)
        elif result.save_requested or self.state.best_step == self.state.step:
            self.saver.save(self.state, must=False)
        return result

    def _review(self) -> Evaluation | None:
        """Judge the latest step's loss, and evaluate the model if that is due."""
        if self.rollback.is_only_harder_data(self.state):
            self.state = self.state.after_harder_data()
        if self.rollback.is_due(self.state) or not self.evaluator.is_due(self.state):
            return None
        evaluation = self.evaluator.run(self.state)
        is_worse = evaluation.outcome is not None and evaluation.outcome.is_worse
        self.state = self.state.after_evaluation(evaluation.metrics, evaluation.reached_target, is_worse)
        return evaluation

    def _save(self) -> None:
        if self.state.step:
            self.saver.save(self.state, must=True)
