"""Make a run's choices: batch, precision and recipe. `train` and `plan` both resolve their job here."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from minimind_ds.config import batch, engine_config, precision, recipe
from minimind_ds.config.batch import BatchSize
from minimind_ds.config.deepspeed_file import DeepSpeedFile
from minimind_ds.config.kinds import KINDS, Kind
from minimind_ds.config.precision import Precision
from minimind_ds.config.settings import Batching, JobSettings
from minimind_ds.data.sample.sampler import Sampler
from minimind_ds.model.presets import ModelShape
from minimind_ds.train.checkpoint.state import RunState
from minimind_ds.train.guards.memory import Footprint
from minimind_ds.train.schedule import Schedule


@dataclass(frozen=True)
class Hardware:
    """What the choices depend on, of real machines or of planned ones."""

    ranks: int
    native_formats: Collection[str]  # the 16-bit formats that the device has
    can_emulate: bool  # whether it will run the others, however slowly


@dataclass(frozen=True)
class Job:
    """The choices, the same on all ranks."""

    max_seq_len: int
    size: BatchSize
    batching: Batching
    precision: Precision
    precision_notice: str | None
    stage: int
    schedule: Schedule
    footprint: Footprint


def resolve_job(
    settings: JobSettings,
    file: DeepSpeedFile,
    shape: ModelShape,
    hardware: Hardware,
    sampler: Sampler | None,
    saved: RunState | None = None,
    stop_at_target: bool = False,
) -> Job:
    """Flags beat the file. What neither states comes from the `saved` state, or from the defaults.

    A plan may have no data, and so no `sampler`. Then an epoch is taken to be one step of text with full rows.
    """
    kind: Kind = sampler.examples.kind if sampler else "text"
    length = sampler.examples.max_seq_len if sampler else settings.max_seq_len or KINDS[kind].max_seq_len

    rows_per_step = saved.rows_per_step if saved else None
    if settings.tokens_per_step:
        rows_per_step = max(1, round(settings.tokens_per_step / length))
    size = batch.resolve(file, hardware.ranks, settings.micro_batch_size, settings.accumulation_steps, rows_per_step)

    tokens_per_step = size.rows_per_step * length
    tokens_per_epoch = sampler.examples.targets if sampler else tokens_per_step
    steps_per_epoch = sampler.steps_per_epoch(size.rows_per_step) if sampler else 1
    chosen = recipe.resolve(settings, file, kind, tokens_per_epoch, steps_per_epoch, saved.recipe if saved else None)

    arithmetic, notice = precision.choose(settings.precision, file, hardware.native_formats, hardware.can_emulate)
    stage = engine_config.effective_stage(file, arithmetic)
    return Job(
        max_seq_len=length,
        size=size,
        batching=settings.batching,
        precision=arithmetic,
        precision_notice=notice,
        stage=stage,
        schedule=Schedule(chosen, tokens_per_step, tokens_per_epoch, steps_per_epoch, stop_at_target),
        footprint=Footprint(shape, length, arithmetic, stage, size.ranks, chosen.optimizer, file.offloads_optimizer),
    )
