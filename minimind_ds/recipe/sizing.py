"""The length and the step size of a run that states neither. The runs are in docs/contributing/experiments.md."""

from __future__ import annotations

import math
from dataclasses import dataclass

from minimind_ds.config.batch import ceil_div
from minimind_ds.config.units import show_count
from minimind_ds.recipe.optimizers import OPTIMIZERS
from minimind_ds.recipe.recipe import Length, RunSize
from minimind_ds.recipe.stages import Defaults, Stage

# The step is STEP_TOKENS for a run of RUN_TOKENS, and grows as a power of the run's length.
RUN_TOKENS = 1_000_000
STEP_TOKENS = 1500
STEP_EXPONENT = 0.57
MAX_STEP_TOKENS = 1 << 20
FAR_STEP_RATIO = 8
ONE_EPOCH = Length(1, "epochs")
# Pretraining reads fragments for this share of its tokens. The rest teaches the model whole rows.
EARLY_SHARE, MAX_EARLY_SHARE = 0.8, 0.9
MAX_LATE_PASSES = 2.5  # over repeated text, which has no noise by then
MIN_FRAGMENT, FRAGMENTS_A_ROW = 128, 4
MIN_STEPS_FOR_FRAGMENTS = 100  # a shorter run would leave too few steps for whole rows


@dataclass(frozen=True)
class Epoch:
    """The size of one pass over the data."""

    rows: int
    targets: int
    max_seq_len: int
    ends: bool = True  # a mixture's rows go on without a break
    examples: int = 0

    def steps(self, rows_per_step: int) -> int:
        return ceil_div(self.rows, rows_per_step)

    def positions_in(self, length: Length) -> float:
        """Of a run whose length is in epochs or in target tokens."""
        return length.to("epochs", self.targets) * self.rows * self.max_seq_len

    def targets_in(self, run: RunSize) -> float:
        return run.length.to("tokens", self.targets, self.rows * self.max_seq_len / run.tokens_per_step)

    def run_of(self, length: Length, rows_per_step: int) -> RunSize:
        """Returns a run of that length on this data."""
        steps = math.ceil(length.to("steps", self.targets, self.steps(rows_per_step)))
        return RunSize(length, steps, rows_per_step * self.max_seq_len)


def automatic_rows(defaults: Defaults, epoch: Epoch, length: Length) -> tuple[int, str] | None:
    """The rows of a step, and the reason. A length in steps grows with the step, so no size suits it best."""
    if wanted := defaults.stage.examples_per_step:
        rows = max(1, round(wanted * epoch.rows / epoch.examples))
        return rows, f"a batch of about {rows * epoch.examples / epoch.rows:.0f} examples suits {defaults.name}"
    if length.unit == "steps":
        return None
    positions = epoch.positions_in(length)
    tokens = min(MAX_STEP_TOKENS, STEP_TOKENS * (positions / RUN_TOKENS) ** STEP_EXPONENT)
    tokens = max(tokens, OPTIMIZERS[defaults.optimizer].least_tokens_a_width * defaults.width)
    rows = 1 << max(0, round(math.log2(tokens / epoch.max_seq_len)))  # the usual numbers of ranks divide it
    return rows, f"the batch size suits a run of {show_count(positions)} positions"


def early_tokens(total: float, distinct: float) -> int:
    """How many of a run's `total` targets come before its last part. `distinct` are those of one pass, less copies."""
    return round(max(EARLY_SHARE * total, min(MAX_EARLY_SHARE * total, total - MAX_LATE_PASSES * distinct)))


def fragment_length(epoch: Epoch, run: RunSize) -> int:
    """This is for pretraining on text.

    It is 0 where there is nothing to gain, as when the documents are that short already.
    """
    length = max(MIN_FRAGMENT, epoch.max_seq_len // FRAGMENTS_A_ROW)
    divides_rows = epoch.max_seq_len > length and epoch.max_seq_len % length == 0
    is_worth_it = run.steps >= MIN_STEPS_FOR_FRAGMENTS and epoch.targets > length * epoch.examples
    return length if divides_rows and is_worth_it else 0


def automatic_epochs(stage: Stage, steps_per_epoch: int, distinct_share: float) -> int:
    """Enough to learn from, within the stage's limit. Copies in the data are repeats too, so they count towards it."""
    most = max(1, round(stage.max_epochs * distinct_share))
    return min(most, math.ceil(stage.min_steps / steps_per_epoch))


def stated_step_warning(defaults: Defaults, epoch: Epoch, run: RunSize) -> str | None:
    """For a step that a file or a flag has fixed, if it leaves too few steps or is far from the automatic one."""
    stage, automatic = defaults.stage, automatic_rows(defaults, epoch, run.length)
    if run.length.unit == "steps" or automatic is None:
        return None
    if run.steps < stage.min_steps / 2:
        return (
            f"steps of {run.tokens_per_step:,} tokens leave this run only {run.steps}, and {defaults.name} needs about "
            f"{stage.min_steps} to learn. --tokens-per-step auto chooses a step and a length that give enough."
        )
    suited = automatic[0] * epoch.max_seq_len
    smaller, larger = sorted((suited, run.tokens_per_step))
    if stage.examples_per_step or larger <= FAR_STEP_RATIO * smaller:
        return None
    return (
        f"a step of {run.tokens_per_step:,} tokens is far from the {suited:,} that suit a run of "
        f"{show_count(epoch.positions_in(run.length))}; --tokens-per-step auto chooses that"
    )
