"""What earlier recipe versions did otherwise. Their runs keep it, so nothing here may change. Newcomers can skip it."""

from __future__ import annotations

from typing import NamedTuple


class Rules(NamedTuple):
    """The defaults are today's."""

    scales_pretraining: bool = True  # whether the rate and Muon's settings go by the model and the run
    knows_continued_pretraining: bool = True  # whether text under --init-from has defaults of its own
    keeps_row_length: bool = True  # of the model of --init-from
    fits_micro_batch: bool = True  # unasked. A run that keeps its micro-batch keeps its very bits
    has_polar_rounds: bool = True  # else Muon has Jordan's five equal rounds


EARLIER = {1: Rules(False, False, False, False, False), 2: Rules(has_polar_rounds=False)}


def rules_of(recipe_version: int | None) -> Rules:
    """None is today's version."""
    return EARLIER.get(recipe_version or 0, Rules())
