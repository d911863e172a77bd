"""Whether a run has made its model better or worse, by the held-out figures before step 1 and now."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from minimind_ds.objectives.watch import Watch
from minimind_ds.run_files import MIN_STEPS_TO_JUDGE

MIN_GAIN_SHARE = 0.01  # of the held-out loss at the start
# In nats a token. On small tasks, runs whose loss fell and ended above this were those that answered badly.
STILL_FALLING = 0.1
OVERFIT_RATIO = 1.2  # of the held-out loss to the training loss
MIN_EXAMPLES_TO_SEE_OVERFITTING = 10


@dataclass(frozen=True)
class Outcome:
    """Only a run that starts from a model has one."""

    watch: Watch
    start: dict[str, float]
    end: dict[str, float]
    examples: int  # how many are held out
    basis: str  # the same in words

    @property
    def is_worse(self) -> bool:
        """Clearly, and not by the noise of sampling."""
        watch = self.watch
        return watch.harm(self.end) > watch.harm(self.start) + watch.noise(self._spread, self.examples)

    @property
    def _spread(self) -> float:
        """Pooled over both measurements."""
        return float(np.hypot(self.watch.spread(self.start), self.watch.spread(self.end)) / 2**0.5)

    def shortfall(self, losses: NDArray[np.float64], lr: float) -> str | None:
        """If a finished run with these training losses has gained nothing, or has much left to gain."""
        if len(losses) < MIN_STEPS_TO_JUDGE or self.is_worse or not ("loss" in self.start and "loss" in self.end):
            return None
        remedy = f"Train again with more --epochs, or with a higher learning rate, such as --lr {3 * lr:.1g}."
        gain = self.start["loss"] - self.end["loss"]
        noise = 2 * self._spread / self.examples**0.5
        if gain <= max(MIN_GAIN_SHARE * abs(self.start["loss"]), noise / 2):
            return f"the run gained nothing beyond the noise. {remedy} Or the model knew this data already."
        if gain <= noise:
            return f"{self.basis} are too few to tell this gain from noise. Check it on more, with `eval --against`."
        _, _, middle, _, last = np.array_split(losses, 5)
        fall, error = middle.mean() - last.mean(), np.hypot(middle.std(), last.std()) / len(last) ** 0.5
        is_falling = fall > max(STILL_FALLING, 2 * error) and last.mean() > STILL_FALLING
        if self.watch.figure != "loss" or not is_falling or self.end["loss"] >= OVERFIT_RATIO * last.mean():
            return None
        evidence = f"the loss still fell from {middle.mean():.3f} to {last.mean():.3f} in the run's second half"
        if self.examples < MIN_EXAMPLES_TO_SEE_OVERFITTING:
            return (
                f"{evidence}. The model may be far from converged, or be learning its data by heart: {self.basis} "
                f"held out are too few to tell. Are its replies poor? {remedy}"
            )
        return f"the model is far from converged: {evidence}. {remedy}"

    def describe(self) -> str:
        """Both figures, as a clause."""
        start, end = (figures.get(self.watch.figure, float("nan")) for figures in (self.start, self.end))
        return f"the held-out {self.watch.words} went from {start:.4f} to {end:.4f}, on {self.basis}"
