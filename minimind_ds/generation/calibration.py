"""Turn a label's raw score into the chance that it is right, by Platt scaling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

MOST_SURE = 1 - 1e-7  # fp32 tells no more apart
LEAST_SLOPE = 0.01  # so that rows keep the order of their scores
NEWTON_STEPS, RIDGE = 30, 1e-3


def _log_odds(chances: ArrayLike) -> NDArray[np.float64]:
    clipped = np.clip(np.asarray(chances, np.float64), 1 - MOST_SURE, MOST_SURE)
    return np.log(clipped / (1 - clipped))


def _chances(log_odds: NDArray[np.float64]) -> NDArray[np.float64]:
    return (1 + np.tanh(log_odds / 2)) / 2


class Calibration(NamedTuple):
    """A straight line from the log-odds of the score to those of being right."""

    slope: float
    offset: float

    @classmethod
    def fit(cls, scores: Sequence[float], is_right: Sequence[bool]) -> Calibration:
        """The rows must not have been trained on. Platt's targets keep it short of certainty if all are right."""
        right, wrong = sum(is_right), len(is_right) - sum(is_right)
        targets = np.where(is_right, (right + 1) / (right + 2), 1 / (wrong + 2))
        features, line = np.stack([_log_odds(scores), np.ones(len(scores))], axis=1), np.zeros(2)
        for _ in range(NEWTON_STEPS):
            chances = _chances(features @ line)
            curvature = (features.T * chances * (1 - chances)) @ features + RIDGE * np.eye(2)
            line -= np.linalg.solve(curvature, features.T @ (chances - targets) + RIDGE * line)
        if line[0] < LEAST_SLOPE:
            line[:] = LEAST_SLOPE, _log_odds(targets.mean()) - LEAST_SLOPE * features[:, 0].mean()
        return cls(*line.tolist())

    def confidence(self, score: float) -> float:
        return float(_chances(self.slope * _log_odds(score) + self.offset))
