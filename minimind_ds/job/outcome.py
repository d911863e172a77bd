"""Whether a run has made its model better or worse, by the held-out figures before step 1 and now."""

from __future__ import annotations

from dataclasses import dataclass

from minimind_ds.objectives.watch import Watch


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
        noise = watch.noise(max(watch.spread(self.start), watch.spread(self.end)), self.examples)
        return watch.harm(self.end) > watch.harm(self.start) + noise

    def describe(self) -> str:
        """Both figures, as a clause."""
        start, end = (figures.get(self.watch.figure, float("nan")) for figures in (self.start, self.end))
        return f"the held-out {self.watch.words} went from {start:.4f} to {end:.4f}, on {self.basis}"
