"""Fill the gaps in a run's settings, once its model and data are known. `train` and `plan` both decide here.

A resumed run has no gaps, since its record states everything. So no default ever changes a run that has begun.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from minimind_ds.config.batch import BatchSize
from minimind_ds.config.kinds import Kind
from minimind_ds.config.noise import Noise
from minimind_ds.config.settings import RunSettings
from minimind_ds.data.read.corpus import READER_VERSION
from minimind_ds.data.sample.sampler import ORDER_VERSION
from minimind_ds.errors import InputError
from minimind_ds.model.shape import ModelShape
from minimind_ds.recipe import labels as label_rules
from minimind_ds.recipe import sizing
from minimind_ds.recipe.recipe import LENGTH_UNITS, Length
from minimind_ds.recipe.sizing import Epoch
from minimind_ds.recipe.stages import Base, Defaults
from minimind_ds.runs.footprint import Footprint
from minimind_ds.runs.merge import RECIPE_FIELDS, Merged
from minimind_ds.runs.method import Method
from minimind_ds.runs.run_config import RunConfig
from minimind_ds.runs.schedule import Schedule
from minimind_ds.runs.state import RunState
from minimind_ds.zero import batch, engine_config, precision

MIN_RANK_FILL = 0.8
# The flags that fields of `RunConfig` stand for.
SETTLED_FLAGS = {*RECIPE_FIELDS, *LENGTH_UNITS, "seed", "max_seq_len", "tokens_per_step"}


@dataclass(frozen=True)
class Hardware:
    """Of real machines, or of planned ones. It decides how a step is divided, and never what the step is."""

    ranks: int
    native_formats: Collection[str]  # the 16-bit formats that the device has
    device_type: str
    memory_limit: int | None  # bytes a rank; None if a plan names no card


@dataclass(frozen=True)
class Facts:
    """What the model and the data turned out to be. A plan without data has no fingerprints."""

    shape: ModelShape
    method: Method
    epoch: Epoch
    kind: Kind = "text"  # of most of the data
    distinct_share: float = 1.0  # of the examples; the others are copies
    noise: Noise | None = None  # for a table of labels
    base: Base | None = None  # None for random weights
    teacher: ModelShape | None = None
    # These go into `RunConfig` as they are.
    tokenizer: str = ""
    initial_weights: str | None = None
    teacher_digest: str | None = None
    data: str = ""
    data_weights: list[float] = field(default_factory=list)
    held_out: dict[str, list[int]] = field(default_factory=dict)
    valid_fingerprint: str = ""
    code_digest: str = ""
    revisions: dict[str, str] = field(default_factory=dict)  # of the data sets that are on a hub
    earlier_stages: list[dict[str, Any]] = field(default_factory=list)  # of the model that it starts from


@dataclass(frozen=True)
class Job:
    """A run's config, and how this hardware begins to carry it out. It is the same on all ranks."""

    config: RunConfig
    method: Method
    schedule: Schedule
    size: BatchSize
    fits_micro_batch: bool  # whether the micro-batch is "auto"
    footprint: Footprint
    precision_notice: str | None
    warnings: list[str]

    @property
    def reasons(self) -> list[str]:
        """For all that nobody stated."""
        fitted = ["the micro-batch suits the device's memory, and changes no result"]
        return self.config.reasons + fitted * self.fits_micro_batch


def resolve(merged: Merged, facts: Facts, hardware: Hardware, saved: RunState | None = None) -> Job:
    """`saved` is the state of the checkpoint that is resumed."""
    settings, file, epoch, shape = merged.settings, merged.file, facts.epoch, facts.shape
    method = facts.method.for_experts(settings) if shape.experts else facts.method
    objective = method.objective
    if settings.target_perplexity and not objective.has_perplexity:
        raise InputError(f"{objective.name} measures no perplexity; leave out --target-perplexity")
    defaults = Defaults(facts.kind, shape.hidden_size, facts.base, lora=method.lora is not None)

    # 1. The step and the length, which go by the data and never by the hardware, unless a JSON multiplies them out.
    rows, length, reasons, is_automatic = _step_and_length(merged, facts, defaults)
    cap = settings.micro_batch_size if isinstance(settings.micro_batch_size, int) else None
    size = batch.resolve(file, hardware.ranks, cap, settings.accumulation_steps, rows)
    run = epoch.run_of(length, size.rows_per_step)
    warnings = [
        None if is_automatic or saved else sizing.stated_step_warning(defaults, epoch, run),
        _idle_ranks_warning(size, is_automatic, epoch.max_seq_len),
    ]

    # 2. The recipe, which goes by the stage, the model and that step.
    for_labels = label_rules.recipe_for(epoch.examples, bool(facts.base)) if facts.noise else {}
    recipe = defaults.recipe(for_labels | merged.recipe, run)
    if "lr" not in merged.recipe:
        reasons.append(defaults.reason_for_rate)
    steps_per_epoch = epoch.steps(size.rows_per_step)
    schedule = Schedule(
        recipe, run.tokens_per_step, epoch.targets, steps_per_epoch, epoch.ends, settings.stop_at_target
    )
    if saved:
        schedule = schedule.warming_up_again(saved)

    # 3. The arithmetic and the micro-batch, which go by the hardware.
    can_emulate = hardware.device_type == "cpu"
    arithmetic, notice = precision.choose(settings.precision, file, hardware.native_formats, can_emulate)
    zero_stage = engine_config.effective_stage(file, arithmetic)
    footprint = Footprint(
        shape,
        epoch.max_seq_len,
        arithmetic,
        zero_stage,
        hardware.ranks,
        recipe.optimizer,
        file.offloads_optimizer,
        lora=method.lora,
        frozen=shape if objective.has_reference and not method.lora else facts.teacher,
        loss_by_token=objective.loss_by_token,
    )
    if objective.reply_budget:
        size = replace(size, rows_each=objective.reply_budget.replies)
    if fits_micro_batch := batch.micro_batch_is_auto(file, settings):
        cap = footprint.rows_that_fit(hardware.memory_limit, settings.gradient_checkpointing, hardware.device_type)
        size = replace(size, micro_batch_cap=cap)

    config = RunConfig(
        tokenizer=facts.tokenizer,
        data=facts.data,
        data_weights=facts.data_weights,
        shape=shape,
        initial_weights=facts.initial_weights,
        seed=settings.seed or 0,
        max_seq_len=epoch.max_seq_len,
        objective=objective.name,
        method=method.identity() | ({"teacher": facts.teacher_digest} if facts.teacher_digest else {}),
        recipe=schedule.recipe,
        rows_per_step=size.rows_per_step,
        held_out=facts.held_out,
        held_out_count=sum(map(len, facts.held_out.values())),
        distinct_share=saved.config.distinct_share if saved else facts.distinct_share,
        noise=facts.noise,
        valid_fingerprint=facts.valid_fingerprint,
        code_digest=facts.code_digest,
        revisions=facts.revisions,
        earlier_stages=facts.earlier_stages,
        reader_version=READER_VERSION,
        data_order=ORDER_VERSION,
        settings=_other_settings(settings, method, has_labels=facts.noise is not None),
        directory=str(Path.cwd()),
        deepspeed=file.as_written,
        precision=arithmetic,
        zero_stage=zero_stage,
        stage=(saved and saved.config.stage) or defaults.name,
        reasons=saved.config.reasons if saved else reasons,
    )
    return Job(config, method, schedule, size, fits_micro_batch, footprint, notice, list(filter(None, warnings)))


def _step_and_length(merged: Merged, facts: Facts, defaults: Defaults) -> tuple[int | None, Length, list[str], bool]:
    """With the reasons, and whether the step is the rule's. The rows are None where the DeepSpeed file decides."""
    settings, epoch = merged.settings, facts.epoch
    length, reasons = sizing.ONE_EPOCH, []
    if is_stated := "length" in merged.recipe:
        length = Length(merged.recipe["length"], merged.recipe["length_unit"])
    elif facts.noise:
        length, reason = label_rules.length_for(epoch, facts.distinct_share, facts.shape.parameters, bool(facts.base))
        reasons.append(reason)
    if isinstance(settings.tokens_per_step, int):
        return max(1, round(settings.tokens_per_step / epoch.max_seq_len)), length, reasons, False
    if merged.rows_per_step or not batch.step_is_auto(merged.file, settings):
        return merged.rows_per_step, length, reasons, False

    unsuited = batch.DEFAULT_ROWS_PER_STEP, "--steps gives no length to suit the batch size to; --tokens does"
    rows, reason = sizing.automatic_rows(defaults, epoch, length) or unsuited
    epochs = sizing.automatic_epochs(defaults.stage, epoch.steps(rows), facts.distinct_share)
    if facts.noise:
        return label_rules.rows_for(rows, epoch), length, [*reasons, reason], True
    if is_stated or epochs == 1:
        return rows, length, [reason], True
    repeats = f"the run has {epochs} epochs, since one has too few steps to learn ({epoch.steps(rows)})"
    return rows, Length(epochs, "epochs"), [reason, repeats], True


def _other_settings(settings: RunSettings, method: Method, has_labels: bool) -> RunSettings:
    usual = label_rules.GRAD_NORM_WARNING if has_labels else method.objective.grad_norm_warning
    threshold = settings.grad_norm_warning or usual
    values = settings.model_dump(exclude=SETTLED_FLAGS) | method.flags() | {"grad_norm_warning": threshold}
    return RunSettings.model_validate(values)


def _idle_ranks_warning(size: BatchSize, is_automatic: bool, max_seq_len: int) -> str | None:
    room = size.rows_per_rank * size.ranks
    if size.rows_per_step >= size.ranks and (not is_automatic or size.rows_per_step / room >= MIN_RANK_FILL):
        return None
    return (
        f"a step of {size.rows_in_words} is too small to fill {size.ranks} ranks: "
        f"{1 - size.rows_per_step / room:.0%} of their work is filler. "
        f"Use fewer ranks, or --tokens-per-step {room * max_seq_len}, which changes the update."
    )
