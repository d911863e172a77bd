"""95% confidence intervals for a mean over prompts, and for a difference between two models on the same prompts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean, stdev

Z = 1.959964
FIRST_T_QUANTILES = {1: 12.706, 2: 4.303, 3: 3.182}
Interval = tuple[float, float]


def _t_quantile(degrees: int) -> float:
    """Student's, by Fisher's expansion, which is within 1% from 4 degrees of freedom on."""
    series = Z + (Z**3 + Z) / (4 * degrees) + (5 * Z**5 + 16 * Z**3 + 3 * Z) / (96 * degrees**2)
    return FIRST_T_QUANTILES.get(degrees, series)


def interval_around_mean(values: Sequence[float]) -> Interval:
    """Returns Student's interval."""
    if len(values) < 2:
        return -math.inf, math.inf
    half = _t_quantile(len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return fmean(values) - half, fmean(values) + half


def mean_interval(values: Sequence[float]) -> Interval:
    """For right-or-wrong values it is Wilson's, which still has a width when all are right or all are wrong."""
    if not set(values) <= {0, 1}:
        return interval_around_mean(values)
    count, share = len(values), fmean(values)
    middle = (count * share + Z**2 / 2) / (count + Z**2)
    half = Z * math.sqrt(count * share * (1 - share) + Z**2 / 4) / (count + Z**2)
    return max(0.0, min(share, middle - half)), min(1.0, max(share, middle + half))


def difference_interval(differences: Sequence[float]) -> Interval:
    """For right-or-wrong values it is Bonett and Price's (2012), which does not take a few lucky prompts for a gain."""
    if not set(differences) <= {-1, 0, 1} or not any(differences):
        return interval_around_mean(differences)
    count = len(differences) + 2
    wins, losses = ((differences.count(sign) + 1) / count for sign in (1, -1))
    half = Z * math.sqrt((wins + losses - (wins - losses) ** 2) / count)
    return max(-1.0, wins - losses - half), min(1.0, wins - losses + half)
