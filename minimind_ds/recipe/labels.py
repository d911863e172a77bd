"""What suits a table of labels. docs/contributing/experiments.md has the runs behind the rules."""

from __future__ import annotations

import math

from minimind_ds.recipe.recipe import Length, RunSize
from minimind_ds.recipe.repeats import ENOUGH_TOKENS_A_PARAMETER
from minimind_ds.recipe.sizing import Epoch

STAGE = "learning labels"  # from random weights, in place of "pretraining"
ROW_LENGTHS = (256, 512)  # if every prompt fits. Short rows make small steps possible, and attention cheap
GRAD_NORM_WARNING = 100.0  # a step has few targets, so a healthy gradient is large
# The figures below are for a table of this many rows. A larger one needs less of each.
SMALL_TABLE = 1000
SMALL_STEP_TOKENS = 1024
# By whether the run starts from a model. That knows the language, so it has less to learn and no rare tokens.
EPOCHS, MAX_EPOCHS = {False: 55, True: 6}, {False: 300, True: 20}
# No word is left out by default: without its "not", a row would teach the wrong label.
BPE_DROPOUT = {False: 0.2, True: 0.0}
WEIGHT_DECAY = 1.0  # from random weights. It would wear a pretrained model down
# By then the model knows its rows, and each step fits them in another way. Their average does best on new rows.
MIN_PASSES_TO_AVERAGE = 10


def _for_size(strength: float, rows: int) -> float:
    return round(float(strength * min(1.0, SMALL_TABLE / rows) ** 0.3), 2)


def noise_for(rows: int, from_model: bool) -> dict[str, float]:
    """Returns fields of `Recipe`, for a table of that many rows."""
    return {"word_dropout": 0.0, "bpe_dropout": _for_size(BPE_DROPOUT[from_model], rows)}


def recipe_for(epoch: Epoch, run: RunSize, from_model: bool) -> dict[str, float]:
    """Returns the fields of `Recipe` that go by the run's length."""
    if from_model:
        return {}
    averages = epoch.targets_in(run) >= MIN_PASSES_TO_AVERAGE * epoch.targets
    return {"weight_decay": _for_size(WEIGHT_DECAY, epoch.examples), "average_weights": averages}


def rows_for(usual: int, epoch: Epoch) -> int:
    """The rows of a step. The `usual` number grows with the run's length, which here is mostly repeats."""
    return min(usual, max(1, SMALL_STEP_TOKENS // epoch.max_seq_len)) if epoch.examples <= SMALL_TABLE else usual


def length_for(epoch: Epoch, distinct_share: float, parameters: int, from_model: bool) -> tuple[Length, str]:
    """With the reason. Copies of a row count as passes over it."""
    rows = epoch.examples * distinct_share
    wanted = min(MAX_EPOCHS[from_model], EPOCHS[from_model] * math.sqrt(SMALL_TABLE / rows)) * distinct_share
    epochs = max(1, round(min(wanted, ENOUGH_TOKENS_A_PARAMETER * parameters / (epoch.rows * epoch.max_seq_len))))
    passes = "one pass" if epochs == 1 else f"{epochs} passes"
    reason = f"{epoch.examples:,} rows with labels get {passes}"
    return Length(epochs, "epochs"), reason
