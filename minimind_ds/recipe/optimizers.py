"""All that the defaults need to know of each optimizer. The runs are in docs/contributing/experiments.md."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from minimind_ds.config.settings import OptimizerName

WIDTH = 128  # the hidden size that the rates are stated for
# A step above RATE_STEP_TOKENS has less noise, and so bears a somewhat higher rate.
RATE_STEP_TOKENS = 2048
RATE_STEP_EXPONENT = 0.25
MAX_STEP_FACTOR = 1.5
MAX_RATE = 1e-2

SHORT_RUN_STEPS, LONG_RUN_STEPS = 500, 10_000
SHORT_AND_LONG = {
    "momentum": (0.85, 0.95),
    "beta1": (0.7, 0.9),
    "beta2": (0.99, 0.98),
    "query_key_rate_factor": (2.5, 1.0),
}
# For a model of WIDTH: how many times larger the embedding starts, and how many times faster it learns.
EMBEDDING_BOOST = 4.0
USUAL_EMBEDDING_STD = 0.02


def muon_settings(steps: int, width: int) -> dict[str, Any]:
    """The rest of the recipe for pretraining with Muon, in a run of that many steps.

    A short run gains from shorter averages, and from attention that sharpens early. In a long run the latter could
    let attention's logits grow without bound, so it gets the values of published sweeps.
    """
    longness = min(1.0, max(0.0, math.log(steps / SHORT_RUN_STEPS, LONG_RUN_STEPS / SHORT_RUN_STEPS)))
    blended = {name: round(short + (long - short) * longness, 3) for name, (short, long) in SHORT_AND_LONG.items()}
    # The embedding is the head too, where a logit is a sum over the width. So a wider model gets less of the boost.
    boost = round(min(EMBEDDING_BOOST, max(1.0, EMBEDDING_BOOST * WIDTH / width)), 3)
    embedding = {"embedding_std": round(USUAL_EMBEDDING_STD * boost, 5), "embedding_rate_factor": boost}
    return blended | embedding | {"signed_norm": True, "decay_share": 0.7}


@dataclass(frozen=True)
class Optimizer:
    """Its update is in `train/engine/optimizer.py`."""

    rate: float  # for pretraining a model of WIDTH
    width_exponent: float  # the rate falls as this power of the width
    continued_rate: float  # for more text, after the model's own rate has decayed
    warmup_share: float  # of the run, in the stages that have no share of their own
    matrix_moments: tuple[str, ...]  # the state that it keeps for each matrix of the blocks
    orthogonalises: bool = False
    # In a step of fewer tokens than this times the width, the update would be most of the work.
    least_tokens_a_width: int = 0
    # More fields of the recipe for pretraining, given the run's steps and the model's width.
    pretraining_settings: Callable[[int, int], dict[str, Any]] = lambda steps, width: {}

    def pretraining_rate(self, width: int, step_tokens: int = RATE_STEP_TOKENS) -> float:
        """The peak rate, to two digits. The run's length acts through the step."""
        for_step = min(MAX_STEP_FACTOR, max(1.0, step_tokens / RATE_STEP_TOKENS) ** RATE_STEP_EXPONENT)
        return two_digits(min(MAX_RATE, self.rate * (width / WIDTH) ** self.width_exponent * for_step))


ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")
OPTIMIZERS: dict[OptimizerName, Optimizer] = {
    "adamw": Optimizer(
        rate=2e-3, width_exponent=-0.5, continued_rate=1e-4, warmup_share=0.1, matrix_moments=ADAM_MOMENTS
    ),
    "muon": Optimizer(
        rate=4e-3,
        width_exponent=-0.25,
        continued_rate=3e-4,
        warmup_share=0.02,
        matrix_moments=("momentum",),
        orthogonalises=True,
        least_tokens_a_width=4,
        pretraining_settings=muon_settings,
    ),
}
FOR_TEXT: OptimizerName = "muon"
FOR_OTHERS_MODELS: OptimizerName = "adamw"  # also for adapters


def two_digits(rate: float) -> float:
    """Rounded, so that people can type it."""
    return float(f"{rate:.2g}")
