"""What a run would do, worked out without training."""

from __future__ import annotations

import itertools
import math
import statistics
from dataclasses import asdict
from typing import Any, get_args

from minimind_ds.config import batch
from minimind_ds.config.batch import BatchSize
from minimind_ds.config.cards import CARDS, Card, find_card
from minimind_ds.config.lint import load_checked
from minimind_ds.config.precision import has_fp32_weights
from minimind_ds.config.settings import Batching, JobSettings
from minimind_ds.data.sample.layout import fill, lay_out
from minimind_ds.data.sample.sampler import Sampler
from minimind_ds.data.store.cache import Cache
from minimind_ds.errors import InputError
from minimind_ds.model.folder import open_model
from minimind_ds.model.presets import DEFAULT_PRESET, ModelShape, named_shape
from minimind_ds.tools.step_time import ASSUMED_PEAK_SHARE, StepTime, step_time
from minimind_ds.train.inputs import find_starting_model, load_data, make_sampler
from minimind_ds.train.job import Hardware, Job, resolve_job

SAMPLED_STEPS = 50
USABLE_MEMORY_SHARE = 0.8


def splits(rows_per_step: int, ranks: int) -> list[BatchSize]:
    """Micro-batches from one row up to a rank's whole share, by powers of two."""
    caps = [1 << power for power in range(batch.ceil_div(rows_per_step, ranks).bit_length() + 1)]
    sizes = [BatchSize(rows_per_step, cap, ranks) for cap in caps]
    return list({size.micro_batch_size: size for size in sizes}.values())


def _named_card(name: str | None) -> Card | None:
    card = find_card(name) if name else None
    if name and not card:
        raise InputError(f"there is no rate or memory figure for --card {name}; choose among {', '.join(CARDS)}")
    return card


def _shape_and_sampler(settings: JobSettings, cache: Cache) -> tuple[ModelShape, Sampler | None]:
    if settings.data:
        start = find_starting_model(settings, cache, None)
        return start.shape, make_sampler(settings, load_data(settings, cache, start, None).train, None)
    if settings.init_from:
        return open_model(settings.init_from).shape, None
    return named_shape(settings.model or DEFAULT_PRESET), None


def _context_and_fills(job: Job, sampler: Sampler | None) -> tuple[float, dict[str, float]]:
    """From the first steps. Without data, every row is taken to be one document."""
    if sampler is None:
        return job.max_seq_len / 2, {}
    steps = list(itertools.islice(sampler.epoch_steps(job.size.rows_per_step), SAMPLED_STEPS))
    fills = {}
    for mode in get_args(Batching):
        layouts = [lay_out(step.rows, job.size, mode, job.max_seq_len) for step in steps]
        fills[mode] = statistics.harmonic_mean(list(map(fill, layouts)))
    return statistics.mean(step.context for step in steps), fills


def _memory(job: Job, split: BatchSize, checkpointing: bool) -> dict[str, int]:
    parts = job.footprint.state_bytes()
    parts["activations"] = job.footprint.activation_bytes(split.micro_batch_size, checkpointing, "cuda")
    return {**parts, "total": sum(parts.values())}


def _describe_split(job: Job, split: BatchSize, checkpointing: bool, card: Card | None) -> dict[str, Any]:
    total = _memory(job, split, checkpointing)["total"]
    return {
        "micro_batch_size": split.micro_batch_size,
        "accumulation_steps": split.accumulation_steps,
        "memory_bytes": total,
        "fits": total <= USABLE_MEMORY_SHARE * card.memory_gib * 2**30 if card else None,
    }


def make_plan(settings: JobSettings, cache: Cache, ranks: int | None, card_name: str | None) -> dict[str, Any]:
    """The figures of `plan --json`."""
    card = _named_card(card_name)
    file, _ = load_checked(settings.deepspeed_config)
    native_formats = ["fp16"] if card and not card.has_bf16 else ["bf16", "fp16"]
    hardware = Hardware(ranks or batch.implied_ranks(file) or 1, native_formats, can_emulate=False)
    shape, sampler = _shape_and_sampler(settings, cache)
    job = resolve_job(settings, file, shape, hardware, sampler)
    size, schedule, checkpointing = job.size, job.schedule, settings.gradient_checkpointing
    context, fills = _context_and_fills(job, sampler)
    steps = schedule.total_steps if sampler or schedule.recipe.length_unit != "epochs" else None

    notes = [job.precision_notice, schedule.recipe.step_size_warning(schedule.tokens_per_step)]
    timing: StepTime | None = None
    if card and job.precision == "fp32":
        notes.append(f"there is no rate for the {card_name} in fp32, and so no time")
    elif card:
        notes.append(f"there is no measured rate for the {card_name}: assuming {ASSUMED_PEAK_SHARE:.0%} of its peak")
        over_packed = fills.get("packed", 1) / fills.get(job.batching, 1)
        timing = step_time(
            shape,
            card,
            positions=size.rows_per_rank * job.max_seq_len * over_packed,
            context=context,
            micro_batches=math.ceil(size.accumulation_steps * over_packed),
            compiled=job.stage < 3,
            checkpointing=checkpointing,
        )
        if timing.host_seconds > timing.device_seconds:
            notes.append("the card would wait for the host: raise --micro-batch-size, or --tokens-per-step")
    seconds = steps * timing.seconds if steps and timing else None
    ways = splits(size.rows_per_step, size.ranks)
    return {
        "parameters": shape.parameters,
        "ranks": size.ranks,
        "rows_per_step": size.rows_per_step,
        "tokens_per_step": schedule.tokens_per_step,
        "batch": size.describe(),
        "splits": [_describe_split(job, split, checkpointing, card) for split in ways],
        "optimizer": schedule.recipe.optimizer,
        "lr": schedule.peak_rate,
        "steps": steps,
        "precision": job.precision,
        "stage": job.stage,
        "reductions_per_step": 1 if has_fp32_weights(job.precision) else size.accumulation_steps,
        "fill": fills,
        "memory_bytes": _memory(job, size, checkpointing),
        "step_time": asdict(timing) if timing else None,
        "estimated_seconds": seconds,
        "estimated_cost": seconds / 3600 * settings.price_per_hour if seconds and settings.price_per_hour else None,
        "notes": list(filter(None, notes)),
    }
