"""How often pretraining goes over little text, and what keeps the model from learning it by heart.

docs/contributing/experiments.md has the runs behind the rules.
"""

from __future__ import annotations

from minimind_ds.config.units import show_count, show_seconds
from minimind_ds.recipe.optimizers import two_digits
from minimind_ds.recipe.recipe import Length
from minimind_ds.recipe.sizing import Epoch

ENOUGH_TOKENS_A_PARAMETER = 10  # repeating stops there
MAX_PASSES = 25
# The most FLOPs that repeats may add, and the FLOPs a second of the device that the first screen names.
BUDGETS = {"cpu": (2e14, 3e11, "2 recent CPU cores"), "cuda": (5e16, 2.8e13, "an RTX 3090")}

# A run of up to FREE_PASSES needs no regularisation. From there it grows, and reaches its full strength at FULL_PASSES.
FREE_PASSES, FULL_PASSES = 2, 12
DROPOUT = 0.1
# These two are for SMALL_DATA tokens a parameter or fewer. More data needs less of them.
SMALL_DATA = 0.05
DECAY_A_PASS = 0.6  # learning rate x weight decay x steps
BPE_DROPOUT = 0.35
USUAL_WEIGHT_DECAY, MAX_DECAY_A_STEP = 0.1, 0.04


def length_for(
    epoch: Epoch, distinct_share: float, parameters: int, flops_a_token: float, device_type: str
) -> tuple[Length, list[str]]:
    """Returns the length, with the reasons. Copies in the data count as passes over it."""
    wanted = max(1, round(min(MAX_PASSES * distinct_share, ENOUGH_TOKENS_A_PARAMETER * parameters / epoch.targets)))
    if wanted == 1:
        return Length(1, "epochs"), []
    (budget, speed, device), flops_a_pass = BUDGETS[device_type], flops_a_token * epoch.targets
    epochs = min(wanted, 1 + int(budget / flops_a_pass))
    passes = "one pass" if epochs == 1 else f"{epochs} passes"
    sizes = f"{show_count(epoch.targets)} tokens are few for {show_count(parameters)} parameters"
    reasons = [f"{sizes}, so they get {passes}: roughly {show_seconds(epochs * flops_a_pass / speed)} on {device}"]
    if epochs < wanted:
        reasons.append(f"--epochs {wanted} should give a better model, in {wanted / epochs:.2g} times as long")
    return Length(epochs, "epochs"), reasons


def regularisation(passes: float, tokens_a_parameter: float, steps: int, lr: float) -> dict[str, float]:
    """Fields of `Recipe`, for a run that makes that many passes over that many distinct tokens."""
    strength = min(1.0, max(0.0, passes - FREE_PASSES) / (FULL_PASSES - FREE_PASSES))
    dropout = round(DROPOUT * strength, 2)
    strength *= min(1.0, SMALL_DATA / tokens_a_parameter) ** 0.25
    decay_a_step = min(MAX_DECAY_A_STEP, DECAY_A_PASS * strength * passes / steps)
    return {
        "weight_decay": max(USUAL_WEIGHT_DECAY, two_digits(decay_a_step / lr)),
        "dropout": dropout,
        "bpe_dropout": round(BPE_DROPOUT * strength, 2),
    }
