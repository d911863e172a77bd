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
    seeds_by_content: bool = True  # else a sampled reply's seed goes by its prompt's place in the data
    reserves_tool_words: bool = True  # in a tokenizer that is trained
    suits_the_base: bool = True  # else the later stages have AdamW at fixed rates, even from random weights
    dpo_sft_weight: float = 1.0  # the default of --dpo-sft-weight
    short_and_long: tuple[tuple[str, tuple[float, float]], ...] = ()  # where it differs from auto.SHORT_AND_LONG


SECOND = Rules(
    has_polar_rounds=False,
    seeds_by_content=False,
    reserves_tool_words=False,
    suits_the_base=False,
    dpo_sft_weight=0.0,
    short_and_long=(("beta2", (0.99, 0.95)), ("decay_share", (0.4, 0.4))),
)
FIRST = SECOND._replace(
    scales_pretraining=False, knows_continued_pretraining=False, keeps_row_length=False, fits_micro_batch=False
)


def rules_of(recipe_version: int | None) -> Rules:
    """None is today's version."""
    return {1: FIRST, 2: SECOND}.get(recipe_version or 0, Rules())
