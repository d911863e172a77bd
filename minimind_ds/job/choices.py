"""Make a run's choices: batch, precision and recipe. `train` and `plan` both resolve their job here."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from minimind_ds.config import batch, engine_config, precision, recipe, sizing
from minimind_ds.config.batch import BatchSize
from minimind_ds.config.deepspeed_file import DeepSpeedFile
from minimind_ds.config.legacy import rules_of
from minimind_ds.config.precision import Precision
from minimind_ds.config.settings import Batching, JobSettings
from minimind_ds.config.sizing import Epoch, Sizing
from minimind_ds.config.stages import Stage
from minimind_ds.job.footprint import Footprint
from minimind_ds.job.method import Method
from minimind_ds.job.schedule import Schedule
from minimind_ds.job.state import RunState
from minimind_ds.model.shape import ModelShape

MIN_RANK_FILL = 0.8


@dataclass(frozen=True)
class Hardware:
    """What the choices depend on, of real machines or of planned ones."""

    ranks: int
    native_formats: Collection[str]  # the 16-bit formats that the device has
    device_type: str
    memory_limit: int | None  # bytes a rank; None if a plan names no card


@dataclass(frozen=True)
class Job:
    """The choices, the same on all ranks."""

    stage: Stage
    method: Method
    max_seq_len: int
    size: BatchSize
    fits_micro_batch: bool  # whether the micro-batch is "auto"
    batching: Batching
    precision: Precision
    precision_notice: str | None
    zero_stage: int
    schedule: Schedule
    footprint: Footprint
    reasons: list[str]  # for the choices that nobody stated
    warnings: list[str]


def resolve_job(
    settings: JobSettings,
    file: DeepSpeedFile,
    hardware: Hardware,
    shape: ModelShape,
    method: Method,
    stage: Stage,
    epoch: Epoch,
    teacher: ModelShape | None = None,
    saved: RunState | None = None,
) -> Job:
    """Flags beat the file. What neither states comes from the `saved` state, or from the defaults."""
    objective, stop_at_target = method.objective, getattr(settings, "stop_at_target", False)
    if shape.experts:
        method = method.for_experts(settings)
    if saved:
        sized = sizing.resumed(settings, file, hardware.ranks, epoch, saved.recipe, saved.rows_per_step)
        chosen = recipe.restated(settings, file, saved.recipe)
    else:
        sized = sizing.new(settings, file, hardware.ranks, epoch, stage, shape.hidden_size)
        chosen = recipe.new(settings, file, stage, sized.run, shape.hidden_size)
    rows = sized.size.rows_per_step
    schedule = Schedule(chosen, rows * epoch.max_seq_len, epoch.targets, epoch.steps(rows), epoch.ends, stop_at_target)
    if saved:
        schedule = schedule.warming_up_again(saved)

    arithmetic, notice = precision.choose(
        settings.precision, file, hardware.native_formats, can_emulate=hardware.device_type == "cpu"
    )
    zero_stage = engine_config.effective_stage(file, arithmetic)
    footprint = Footprint(
        shape,
        epoch.max_seq_len,
        arithmetic,
        zero_stage,
        hardware.ranks,
        chosen.optimizer,
        file.offloads_optimizer,
        lora=method.lora,
        frozen=shape if objective.has_reference and not method.lora else teacher,
        loss_by_token=objective.loss_by_token,
    )

    size, reasons = sized.size, list(sized.reasons)
    if objective.reply_budget:
        size = replace(size, rows_each=objective.reply_budget.replies)
    fits_micro_batch = batch.micro_batch_is_auto(file, settings) and (
        rules_of(chosen.version).fits_micro_batch or settings.micro_batch_size == "auto"
    )
    if fits_micro_batch:
        cap = footprint.rows_that_fit(hardware.memory_limit, settings.gradient_checkpointing, hardware.device_type)
        size = replace(size, micro_batch_cap=cap)
        reasons.append("the micro-batch suits the device's memory, and changes no result")
    if not saved:
        reasons += recipe.reasons(settings, file, stage)
    warnings = [
        None
        if saved
        else sizing.few_steps_warning(sized, stage) or sizing.step_size_warning(sized.run, shape.hidden_size, stage),
        _idle_ranks_warning(sized, epoch.max_seq_len),
    ]
    return Job(
        stage=stage,
        method=method,
        max_seq_len=epoch.max_seq_len,
        size=size,
        fits_micro_batch=fits_micro_batch,
        batching=settings.batching,
        precision=arithmetic,
        precision_notice=notice,
        zero_stage=zero_stage,
        schedule=schedule,
        footprint=footprint,
        reasons=reasons,
        warnings=list(filter(None, warnings)),
    )


def _idle_ranks_warning(sized: Sizing, max_seq_len: int) -> str | None:
    size = sized.size
    room = size.rows_per_rank * size.ranks
    if size.rows_per_step >= size.ranks and (not sized.by_rule or size.rows_per_step / room >= MIN_RANK_FILL):
        return None
    return (
        f"a step of {size.rows_in_words} is too small to fill {size.ranks} ranks: "
        f"{1 - size.rows_per_step / room:.0%} of their work is filler. "
        f"Use fewer ranks, or --tokens-per-step {room * max_seq_len}, which changes the update."
    )
