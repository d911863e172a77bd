"""Tell a passing bad step from a run that has gone wrong."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict

from minimind_ds.data.sample.sampler import Position, Range
from minimind_ds.objectives.objective import Watch

MAX_NON_FINITE = 3
NON_FINITE_WINDOW = 20
MAX_HIGH_LOSS_STEPS = 10
AVERAGE_WEIGHT = 0.1  # of the newest loss in the running average
# A model can fit the rows that it has just seen while it forgets all else, so a probe takes rows this many steps old.
PROBE_AGE = 5


class StepRange(NamedTuple):
    """A step's number, and where its rows lie."""

    step: int
    start: Position
    end: Position
    signed_metric: float | None = None  # the watched figure on those rows, before their update


class DivergenceGuard(BaseModel):
    """What the recent steps say of the run's health. It is part of `RunState`, and immutable like it."""

    model_config = ConfigDict(frozen=True)

    watch: Watch = Watch()
    spread: float = 0.0  # the watched figure's largest standard deviation so far
    # Of the watched figure, with the sign by which higher is worse.
    average_loss: float | None = None
    lowest_average_loss: float | None = None
    first: StepRange | None = None
    last_good: StepRange | None = None
    recent_good: list[StepRange] = []  # the last PROBE_AGE, oldest first
    at_lowest: StepRange | None = None  # the step at which the average was lowest
    non_finite: list[StepRange] = []  # within the last NON_FINITE_WINDOW steps
    high_loss: list[StepRange] = []  # since the last good step
    # These three are carried back through a rollback.
    non_finite_steps: int = 0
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
        if len(self.high_loss) >= MAX_HIGH_LOSS_STEPS and self.lowest_average_loss is not None:
            level = self.watch.far_from(self.lowest_average_loss)
            return f"the {self.watch.words} stayed {level} for {len(self.high_loss)} steps"
        return None

    def margin(self, signed_metric: float) -> float:
        """How far above `signed_metric` another must be to count as high."""
        return self.watch.margin(signed_metric, self.spread)

    def steps_to_probe(self, now: int) -> list[StepRange]:
        """Good steps whose rows have not just been trained on: a recent one, and the one of the best stretch."""
        candidates = dict.fromkeys([*self.recent_good[:1], self.at_lowest])
        return [good for good in candidates if good and now - good.step >= PROBE_AGE]

    def earlier_harm(self, step: StepRange) -> float:
        """What a probe of that step's rows is held against: their own figure back then, since rows differ widely.

        It is never below the best average, which a step beats only by luck or by being easy.
        """
        return max(
            signed_metric
            for signed_metric in (step.signed_metric, self.lowest_average_loss)
            if signed_metric is not None
        )

    def _with(self, **changes: Any) -> DivergenceGuard:
        return self.model_copy(update=changes)

    def after_step(self, step: StepRange, metrics: Mapping[str, float] | None) -> DivergenceGuard:
        """`metrics` is None for a step whose gradient was not finite."""
        non_finite = [bad for bad in self.non_finite if bad.step > step.step - NON_FINITE_WINDOW]
        if metrics is None or not math.isfinite(signed_metric := self.watch.signed_metric(metrics)):
            return self._with(non_finite=[*non_finite, step], non_finite_steps=self.non_finite_steps + 1)
        step = step._replace(signed_metric=signed_metric)
        guard = self._with(
            non_finite=non_finite, first=self.first or step, spread=max(self.spread, self.watch.spread(metrics))
        )
        if self.average_loss is None or self.lowest_average_loss is None:
            return guard._after_good(step, signed_metric, signed_metric)
        if signed_metric > self.lowest_average_loss + guard.margin(self.lowest_average_loss):
            return guard._with(high_loss=[*self.high_loss, step])
        # At first the loss falls fast. An average that lagged behind it would take a wrecked model's loss for normal.
        weight = max(AVERAGE_WEIGHT, 2 / (2 + step.step - (self.first or step).step))
        average = self.average_loss + weight * (signed_metric - self.average_loss)
        return guard._after_good(step, average, min(self.lowest_average_loss, average))

    def _after_good(self, step: StepRange, average: float | None, lowest: float | None) -> DivergenceGuard:
        return self._with(
            high_loss=[],
            last_good=step,
            recent_good=[*self.recent_good, step][-PROBE_AGE:],
            at_lowest=step if average == lowest else self.at_lowest,
            average_loss=average,
            lowest_average_loss=lowest,
        )

    def after_harder_data(self) -> DivergenceGuard:
        """The latest high loss is the new normal."""
        step = self.high_loss[-1]
        return self._after_good(step, step.signed_metric, step.signed_metric)

    def watching_anew(self, watch: Watch) -> DivergenceGuard:
        """For when the metrics so far do not compare with those to come."""
        forgotten = dict.fromkeys(("average_loss", "lowest_average_loss", "first", "at_lowest"))
        return self._with(watch=watch, spread=0.0, recent_good=[], high_loss=[], **forgotten)

    def without_places(self) -> DivergenceGuard:
        """For when positions in the data have lost their meaning. Only the counts stay."""
        counts = {"watch", "non_finite_steps", "rollbacks"}
        return DivergenceGuard(**{name: getattr(self, name) for name in counts})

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
            rollbacks=self.rollbacks + 1,
            passed_over=sorted({*earlier.passed_over, *self.passed_over, *bad_ranges}),
        )
