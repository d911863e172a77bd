"""Tell a passing bad step from a run that has gone wrong."""

from __future__ import annotations

from typing import NamedTuple

from pydantic import BaseModel

from minimind_ds.data.sampler import Position

MAX_NON_FINITE, NON_FINITE_WINDOW = 3, 20
MAX_HIGH_LOSS_STEPS = 10
MAX_ROLLBACKS = 3
AVERAGE_WEIGHT = 0.1
ADVICE = "Try a lower --lr, --precision bf16 in place of fp16, or --accumulation-steps 1 in a new run."


class Span(NamedTuple):
    step: int
    start: Position
    end: Position


class DivergenceGuard(BaseModel):
    average_loss: float | None = None
    lowest_average_loss: float | None = None
    last_good: Span | None = None
    non_finite: list[Span] = []
    high_loss: list[Span] = []
    # These four are carried back through a rollback.
    non_finite_steps: int = 0
    loss_scale_skips: int = 0
    rollbacks: int = 0
    passed_over: list[tuple[Position, Position]] = []

    @property
    def healthy(self) -> bool:
        """Whether the latest step was a good one."""
        good_step = self.last_good.step if self.last_good else 0
        return all(bad.step < good_step for bad in (*self.non_finite, *self.high_loss))

    @property
    def trouble(self) -> str | None:
        if len(self.non_finite) >= MAX_NON_FINITE:
            return f"{len(self.non_finite)} of the last {NON_FINITE_WINDOW} steps were not finite"
        if len(self.high_loss) >= MAX_HIGH_LOSS_STEPS:
            return f"the loss stayed far above {self.lowest_average_loss:.2f} for {len(self.high_loss)} steps"
        return None

    def observe(self, span: Span, loss: float | None) -> None:
        """`loss` is None for a step that was not finite."""
        self.non_finite = [bad for bad in self.non_finite if bad.step > span.step - NON_FINITE_WINDOW]
        lowest = self.lowest_average_loss
        if loss is None:
            self.non_finite.append(span)
            self.non_finite_steps += 1
        elif lowest is not None and loss > lowest + max(1.0, lowest / 4):
            self.high_loss.append(span)
        else:
            average = loss if self.average_loss is None else self.average_loss
            self.average_loss = average + AVERAGE_WEIGHT * (loss - average)
            self.lowest_average_loss = self.average_loss if lowest is None else min(lowest, self.average_loss)
            self.last_good, self.high_loss = span, []

    def rolled_back_to(self, earlier: DivergenceGuard) -> DivergenceGuard:
        # A high loss shows the damage of the update before it.
        culprit = [self.last_good] if self.high_loss and self.last_good else []
        offending = [(span.start, span.end) for span in (*culprit, *self.non_finite, *self.high_loss)]
        carried = {
            "non_finite": [],
            "non_finite_steps": self.non_finite_steps,
            "loss_scale_skips": self.loss_scale_skips,
            "rollbacks": self.rollbacks + 1,
            "passed_over": sorted({*self.passed_over, *offending}),
        }
        return earlier.model_copy(update=carried, deep=True)
