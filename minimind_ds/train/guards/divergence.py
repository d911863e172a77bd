"""Tell a passing bad step from a run that has gone wrong."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict

from minimind_ds.data.sample.sampler import Position, Range

MAX_NON_FINITE = 3
NON_FINITE_WINDOW = 20
MAX_HIGH_LOSS_STEPS = 10
AVERAGE_WEIGHT = 0.1  # of the newest loss in the running average


class StepRange(NamedTuple):
    """A step's number, and where its rows lie."""

    step: int
    start: Position
    end: Position


def margin(loss: float) -> float:
    """How far above `loss` another must be to count as high: by a quarter, and by 1 at least."""
    return max(1.0, loss / 4)


class DivergenceGuard(BaseModel):
    """What the recent steps say of the run's health. It is part of `RunState`, and immutable like it."""

    model_config = ConfigDict(frozen=True)

    average_loss: float | None = None
    lowest_average_loss: float | None = None
    last_good: StepRange | None = None
    at_lowest: StepRange | None = None  # the step at which the average was lowest
    non_finite: list[StepRange] = []  # within the last NON_FINITE_WINDOW steps
    high_loss: list[StepRange] = []  # since the last good step
    # These four are carried back through a rollback.
    non_finite_steps: int = 0
    loss_scale_skips: int = 0
    rollbacks: int = 0
    passed_over: list[Range] = []  # data that is not trained on
    # Ranges that have been trained on, and are skipped while the run goes back for the data that it passed over.
    already_trained: list[Range] = []

    @property
    def ranges_to_skip(self) -> list[Range]:
        """What the sampler leaves out."""
        return [*self.passed_over, *self.already_trained]

    @property
    def healthy(self) -> bool:
        """Whether the latest step was a good one."""
        good_step = self.last_good.step if self.last_good else 0
        return all(bad.step < good_step for bad in (*self.non_finite, *self.high_loss))

    @property
    def trouble(self) -> str | None:
        """Why the run should roll back, if it should."""
        if len(self.non_finite) >= MAX_NON_FINITE:
            return f"{len(self.non_finite)} of the last {NON_FINITE_WINDOW} steps were not finite"
        if len(self.high_loss) >= MAX_HIGH_LOSS_STEPS:
            return f"the loss stayed far above {self.lowest_average_loss:.2f} for {len(self.high_loss)} steps"
        return None

    def _with(self, **changes: Any) -> DivergenceGuard:
        return self.model_copy(update=changes)

    def after_step(self, step: StepRange, loss: float | None) -> DivergenceGuard:
        """`loss` is None for a step whose gradient was not finite."""
        non_finite = [bad for bad in self.non_finite if bad.step > step.step - NON_FINITE_WINDOW]
        if loss is None or not math.isfinite(loss):
            return self._with(non_finite=[*non_finite, step], non_finite_steps=self.non_finite_steps + 1)
        if self.average_loss is None or self.lowest_average_loss is None:
            average = lowest = loss
        elif loss > self.lowest_average_loss + margin(self.lowest_average_loss):
            return self._with(non_finite=non_finite, high_loss=[*self.high_loss, step])
        else:
            average = self.average_loss + AVERAGE_WEIGHT * (loss - self.average_loss)
            lowest = min(self.lowest_average_loss, average)
        return self._with(
            non_finite=non_finite,
            high_loss=[],
            last_good=step,
            at_lowest=step if average == lowest else self.at_lowest,
            average_loss=average,
            lowest_average_loss=lowest,
        )

    def after_harder_data(self, loss: float) -> DivergenceGuard:
        """The latest high `loss` is the new normal."""
        step = self.high_loss[-1]
        return self._with(high_loss=[], last_good=step, at_lowest=step, average_loss=loss, lowest_average_loss=loss)

    def with_data_restored(self, position: Position) -> tuple[DivergenceGuard, Position]:
        """With nothing passed over, and the position from which a run at `position` makes up for it."""
        behind = sorted((start, min(end, position)) for start, end in self.passed_over if start < position)
        if not behind:
            return self._with(passed_over=[]), position
        already_trained = list(self.already_trained)
        reached = behind[0][0]
        for start, end in [*behind, (position, position)]:
            if reached < start:
                already_trained.append((reached, start))
            reached = max(reached, end)
        return self._with(passed_over=[], already_trained=sorted(already_trained)), behind[0][0]

    def after_loss_scale_skip(self) -> DivergenceGuard:
        """fp16 skips steps while it finds its loss scale. That is no sign of trouble."""
        return self._with(loss_scale_skips=self.loss_scale_skips + 1)

    def after_new_recipe(self) -> DivergenceGuard:
        """A changed recipe resets the count of rollbacks."""
        return self._with(rollbacks=0)

    def rolled_back_to(self, earlier: DivergenceGuard) -> DivergenceGuard:
        """`earlier`, with this guard's counts, and with the bad steps' data passed over."""
        bad_steps = [*self.non_finite, *self.high_loss]
        if self.high_loss and self.last_good:
            # A loss is measured before its step's update. So the first high one was caused by the step before it.
            bad_steps.append(self.last_good)
        bad_ranges = [(bad.start, bad.end) for bad in bad_steps]
        return earlier._with(
            non_finite=[],
            non_finite_steps=self.non_finite_steps,
            loss_scale_skips=self.loss_scale_skips,
            rollbacks=self.rollbacks + 1,
            passed_over=sorted({*earlier.passed_over, *self.passed_over, *bad_ranges}),
        )
