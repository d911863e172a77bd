"""What "auto" means for the step size and the rate. docs/performance.md has the runs that the rule was fitted on."""

from __future__ import annotations

import math
from typing import Any

from minimind_ds.config.legacy import rules_of
from minimind_ds.config.settings import OptimizerName

# The step is STEP_TOKENS for a run of RUN_TOKENS, and grows as a power of the run's length.
RUN_TOKENS = 1_000_000
STEP_TOKENS = 1500
STEP_EXPONENT = 0.57
MAX_STEP_TOKENS = 1 << 20
MUON_TOKENS_A_WIDTH = 4  # in a step of fewer tokens than this times the width, Muon's update is most of the work

# The rate is RATES for a model of WIDTH, and falls as a power of the width.
WIDTH = 128
RATES: dict[OptimizerName, float] = {"muon": 4e-3, "adamw": 2e-3}
WIDTH_EXPONENTS: dict[OptimizerName, float] = {"muon": -0.25, "adamw": -0.5}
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
    "decay_share": (0.4, 0.7),
    "query_key_rate_factor": (2.5, 1.0),
}
# For a model of WIDTH: how many times larger the embedding starts, and how many times faster it learns.
EMBEDDING_BOOST = 4.0
USUAL_EMBEDDING_STD = 0.02


def rows_per_step(run_tokens: float, max_seq_len: int, width: int, optimizer: OptimizerName) -> int:
    """For a run of that many positions. A power of two, which the usual numbers of ranks divide."""
    tokens = min(MAX_STEP_TOKENS, STEP_TOKENS * (run_tokens / RUN_TOKENS) ** STEP_EXPONENT)
    if optimizer == "muon":
        tokens = max(tokens, MUON_TOKENS_A_WIDTH * width)
    return 1 << max(0, round(math.log2(tokens / max_seq_len)))


def rate(optimizer: OptimizerName, width: int, step_tokens: int) -> float:
    """The peak rate for pretraining, to two digits. The run's length acts through the step."""
    for_step = min(MAX_STEP_FACTOR, max(1.0, step_tokens / RATE_STEP_TOKENS) ** RATE_STEP_EXPONENT)
    exact = RATES[optimizer] * (width / WIDTH) ** WIDTH_EXPONENTS[optimizer] * for_step
    return float(f"{min(MAX_RATE, exact):.2g}")


def muon_settings(steps: int, width: int, recipe_version: int | None = None) -> dict[str, Any]:
    """The rest of the recipe for pretraining with Muon, in a run of that many steps.

    A short run gains from shorter averages, and from attention that sharpens early. In a long run the latter could
    let attention's logits grow without bound, so it gets the values of published sweeps.
    """
    longness = min(1.0, max(0.0, math.log(steps / SHORT_RUN_STEPS, LONG_RUN_STEPS / SHORT_RUN_STEPS)))
    ends = SHORT_AND_LONG | dict(rules_of(recipe_version).short_and_long)
    blended = {name: round(short + (long - short) * longness, 3) for name, (short, long) in ends.items()}
    # The embedding is the head too, where a logit is a sum over the width. So a wider model gets less of the boost.
    boost = round(min(EMBEDDING_BOOST, max(1.0, EMBEDDING_BOOST * WIDTH / width)), 3)
    return blended | {"embedding_std": round(USUAL_EMBEDDING_STD * boost, 5), "embedding_rate_factor": boost}
