"""What suits a table of labels. docs/contributing/experiments.md has the runs behind the rules."""

from __future__ import annotations

import math
from dataclasses import replace

from minimind_ds.data.sample.labels import LabelledRows
from minimind_ds.data.sample.prompt_noise import PromptNoise
from minimind_ds.data.sample.sampler import RowOrder
from minimind_ds.recipe.recipe import Length, RunSize
from minimind_ds.recipe.repeats import ENOUGH_TOKENS_A_PARAMETER
from minimind_ds.runs.merge import Merged
from minimind_ds.runs.rules.usual import Rules

STAGE = "learning labels"  # from random weights, in place of "pretraining"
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


def with_prompt_noise(
    merged: Merged, sampler: RowOrder, rows: LabelledRows, from_model: bool
) -> tuple[Merged, RowOrder]:
    """The noise is settled before all other rules, since it makes prompts longer, and so an epoch."""
    proposed = {"word_dropout": 0.0, "bpe_dropout": _for_size(BPE_DROPOUT[from_model], rows.store.examples)}
    recipe = proposed | merged.recipe
    noise = PromptNoise(rows, recipe["word_dropout"], recipe["bpe_dropout"])
    return replace(merged, recipe=recipe), sampler.with_transforms([noise])


class LabelRules(Rules):
    task = "labels"
    techniques = ("word_dropout", "bpe_dropout")

    @property
    def stage(self) -> str:
        return super().stage if self.stats.base else STAGE

    @property
    def grad_norm_warning(self) -> float:
        return GRAD_NORM_WARNING

    def reasons(self) -> list[str]:
        if self.merged.settings.task == "labels":
            return []
        return ["the replies are a column of recurring names, so they are labels; --task chat overrules that"]

    def length(self, device_type: str) -> tuple[Length, list[str]]:
        """Copies of a row count as passes over it."""
        epoch, distinct_share, from_model = self.stats.epoch, self.stats.distinct_share, bool(self.stats.base)
        for_size = EPOCHS[from_model] * math.sqrt(SMALL_TABLE / (epoch.examples * distinct_share))
        enough = ENOUGH_TOKENS_A_PARAMETER * self.stats.shape.parameters / (epoch.rows * epoch.max_seq_len)
        epochs = max(1, round(min(min(MAX_EPOCHS[from_model], for_size) * distinct_share, enough)))
        passes = "one pass" if epochs == 1 else f"{epochs} passes"
        return Length(epochs, "epochs"), [f"{epoch.examples:,} rows with labels get {passes}"]

    def step(self, rows: int, length: Length) -> tuple[int, Length, list[str]]:
        """The usual step grows with the run's length, which here is mostly repeats."""
        if self.stats.epoch.examples <= SMALL_TABLE:
            rows = min(rows, max(1, SMALL_STEP_TOKENS // self.stats.epoch.max_seq_len))
        return rows, length, []

    def proposals(self, run: RunSize) -> dict[str, float]:
        epoch = self.stats.epoch
        if self.stats.base:
            return {}
        averages = epoch.targets_in(run) >= MIN_PASSES_TO_AVERAGE * epoch.targets
        return {"weight_decay": _for_size(WEIGHT_DECAY, epoch.examples), "average_weights": averages}
