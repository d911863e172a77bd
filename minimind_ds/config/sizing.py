"""A run's length and step size, with the reasons for what nobody stated."""

from __future__ import annotations

import math
from dataclasses import dataclass

from minimind_ds.config import auto, batch, recipe
from minimind_ds.config.batch import BatchSize, ceil_div
from minimind_ds.config.deepspeed_file import DeepSpeedFile
from minimind_ds.config.recipe import Length, Recipe, RunSize
from minimind_ds.config.settings import JobSettings
from minimind_ds.config.stages import Stage
from minimind_ds.config.units import show_count

FAR_STEP_RATIO = 8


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
        epochs = length.amount if length.unit == "epochs" else length.amount / self.targets
        return epochs * self.rows * self.max_seq_len


@dataclass(frozen=True)
class Sizing:
    """How long a run is, and how large its steps."""

    size: BatchSize
    run: RunSize
    by_rule: bool  # whether the step is the rule's
    reasons: list[str]


def _run_size(length: Length, rows_per_step: int, epoch: Epoch) -> RunSize:
    steps = length.in_steps(epoch.targets, epoch.steps(rows_per_step))
    tokens_per_step = rows_per_step * epoch.max_seq_len
    positions = steps * tokens_per_step if length.unit == "steps" else epoch.positions_in(length)
    return RunSize(length, steps, tokens_per_step, positions, epoch.max_seq_len)


def _stated_size(settings: JobSettings, file: DeepSpeedFile, ranks: int, epoch: Epoch, rows: int | None) -> BatchSize:
    """`rows` is the step unless --tokens-per-step gives a number."""
    if isinstance(settings.tokens_per_step, int):
        rows = max(1, round(settings.tokens_per_step / epoch.max_seq_len))
    micro_batch_size = settings.micro_batch_size if isinstance(settings.micro_batch_size, int) else None
    return batch.resolve(file, ranks, micro_batch_size, settings.accumulation_steps, rows)


def resumed(
    settings: JobSettings, file: DeepSpeedFile, ranks: int, epoch: Epoch, saved: Recipe, saved_rows: int
) -> Sizing:
    """The step is the checkpoint's, unless --tokens-per-step gives a number."""
    size = _stated_size(settings, file, ranks, epoch, saved_rows)
    length = recipe.stated_length(settings, file) or Length(saved.length, saved.length_unit)
    reasons = [] if size.rows_per_step != saved_rows else ["the batch size is the checkpoint's"]
    return Sizing(size, _run_size(length, size.rows_per_step, epoch), by_rule=False, reasons=reasons)


def new(settings: JobSettings, file: DeepSpeedFile, ranks: int, epoch: Epoch, stage: Stage, width: int) -> Sizing:
    """For a new run of a model with that hidden size."""
    stated = recipe.stated_length(settings, file)
    length = stated or Length(1, "epochs")
    is_auto = batch.step_is_auto(file, settings)
    if not is_auto or (length.unit == "steps" and not stage.examples_per_step):
        size = _stated_size(settings, file, ranks, epoch, None)
        reasons = ["with --steps the batch size grows with the ranks; --tokens-per-step fixes it"] if is_auto else []
        return Sizing(size, _run_size(length, size.rows_per_step, epoch), by_rule=False, reasons=reasons)

    if stage.examples_per_step:
        rows = max(1, round(stage.examples_per_step * epoch.rows / epoch.examples))
        reasons = [f"a batch of about {rows * epoch.examples / epoch.rows:.0f} examples suits {stage.name}"]
    else:
        positions = epoch.positions_in(length)
        rows = auto.rows_per_step(positions, epoch.max_seq_len, width, stage.optimizer)
        reasons = [f"the batch size suits a run of {show_count(positions)} positions"]
    epochs = min(stage.max_epochs, math.ceil(stage.min_steps / epoch.steps(rows)))
    if not stated and epochs > 1:
        length = Length(epochs, "epochs")
        reasons.append(f"the run has {epochs} epochs, since one has too few steps to learn ({epoch.steps(rows)})")
    size = _stated_size(settings, file, ranks, epoch, rows)
    return Sizing(size, _run_size(length, rows, epoch), by_rule=True, reasons=reasons)


def few_steps_warning(sized: Sizing, stage: Stage) -> str | None:
    """For a small data set under a step that a file or a flag has fixed."""
    run = sized.run
    if sized.by_rule or run.length.unit == "steps" or run.steps >= stage.min_steps / 2:
        return None
    return (
        f"steps of {run.tokens_per_step:,} tokens leave this run only {run.steps}, and {stage.name} needs about "
        f"{stage.min_steps} to learn. --tokens-per-step auto chooses a step and a length that give enough."
    )


def step_size_warning(run: RunSize, width: int, stage: Stage) -> str | None:
    """For a step far from the one that "auto" takes. A length in steps grows with the step, so nothing suits it."""
    suited = auto.rows_per_step(run.positions, run.max_seq_len, width, stage.optimizer) * run.max_seq_len
    smaller, larger = sorted((suited, run.tokens_per_step))
    if run.length.unit == "steps" or stage.examples_per_step or larger <= FAR_STEP_RATIO * smaller:
        return None
    return (
        f"a step of {run.tokens_per_step:,} tokens is far from the {suited:,} that suit a run of "
        f"{show_count(run.positions)}; --tokens-per-step auto chooses that"
    )
