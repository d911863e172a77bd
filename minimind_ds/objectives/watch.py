"""The figure that tells whether training helps or harms a model, and how much of a change in it counts."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Watch:
    """Checkpoints hold it. The defaults suit a cross-entropy, in nats a token."""

    figure: str = "loss"  # its key among the objective's figures
    words: str = "loss"
    higher_is_better: bool = False
    # A held-out figure that is worse than the start's by more than this is clearly worse.
    tolerance: float = 0.05
    # A step is far worse than the best if it differs by this share of the best, and by `least_margin`.
    margin_share: float = 0.25
    least_margin: float = 1.0
    # A sampled figure, such as a reward, has no natural scale. This is the key of its standard deviation.
    deviation: str | None = None

    def harm(self, figures: Mapping[str, float]) -> float:
        """The figure, with the sign by which higher is worse."""
        if self.figure not in figures:
            return math.inf  # only finite figures are saved
        return -figures[self.figure] if self.higher_is_better else figures[self.figure]

    def spread(self, figures: Mapping[str, float]) -> float:
        """The standard deviation among single samples; 0 for a figure that is not sampled."""
        return figures.get(self.deviation or "", 0.0)

    def margin(self, harm: float, spread: float) -> float:
        """How far above `harm` another must be to count as far worse."""
        return max(self.least_margin, self.margin_share * abs(harm), spread / 2)

    def noise(self, spread: float, examples: int) -> float:
        """The difference that two measurements on that many examples may have for no reason."""
        return max(self.tolerance, 2 * spread / math.sqrt(examples))

    def far_from(self, harm: float) -> str:
        """Such as "far above 3.20"."""
        return f"far below {-harm:.2f}" if self.higher_is_better else f"far above {harm:.2f}"
