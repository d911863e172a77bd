"""What a run would do, worked out without training."""

from __future__ import annotations

import itertools
import math
import statistics
from dataclasses import asdict
from typing import Any, get_args

from minimind_ds.config import batch, engine_config, precision, recipe
from minimind_ds.config.batch import BatchSize
from minimind_ds.config.cards import CARDS, Card, find_card
from minimind_ds.config.lint import load_checked
from minimind_ds.config.settings import Batching, JobSettings
from minimind_ds.data.cache import Cache
from minimind_ds.data.layout import fill, lay_out
from minimind_ds.data.sampler import Sampler
from minimind_ds.errors import InputError
from minimind_ds.model.activations import activation_bytes, head_bytes
from minimind_ds.model.folder import open_model
from minimind_ds.model.presets import DEFAULT_PRESET, named_shape
from minimind_ds.tools.step_time import ASSUMED_PEAK_SHARE, step_time
from minimind_ds.train import inputs
from minimind_ds.train.device import DTYPES
from minimind_ds.train.job import batch_size
from minimind_ds.train.memory import state_bytes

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


def make_plan(settings: JobSettings, cache: Cache, ranks: int | None, card_name: str | None) -> dict[str, Any]:
    card, (file, _) = _named_card(card_name), load_checked(settings.deepspeed_config)
    ranks = ranks or batch.implied_ranks(file) or 1
    documents = None
    if settings.data:
        origin = inputs.find_origin(settings, cache, None)
        shape, documents = origin.shape, inputs.load_data(settings, cache, origin, None).train
    else:
        shape = (
            open_model(settings.init_from).shape
            if settings.init_from
            else named_shape(settings.model or DEFAULT_PRESET)
        )
    length = documents.max_seq_len if documents else settings.max_seq_len or recipe.DEFAULT_MAX_SEQ_LEN["text"]
    size = batch_size(settings, file, ranks, length, None)
    step_positions = size.rows_per_step * length
    # Without data, every row is taken to be full.
    epoch_tokens, epoch_steps, context, fills = step_positions, 1, length / 2, {}
    if documents:
        sampler = Sampler(documents, settings.seed or 0)
        epoch_tokens, epoch_steps = documents.targets, sampler.steps_per_epoch(size.rows_per_step)
        first = list(itertools.islice(sampler.epoch_steps(size.rows_per_step), SAMPLED_STEPS))
        context = statistics.mean(step.context for step in first)
        for mode in get_args(Batching):
            fills[mode] = statistics.harmonic_mean([fill(lay_out(step.rows, size, mode, length)) for step in first])
    chosen = recipe.resolve(settings, file, documents.store.kind if documents else "text", epoch_tokens, epoch_steps)
    steps = chosen.estimated_steps(epoch_tokens, epoch_steps) if documents or chosen.length_unit != "epochs" else None
    native = ["fp16"] if card and not card.has_bf16 else ["bf16", "fp16"]
    arithmetic, notice = precision.choose(settings.precision, file, native, can_emulate=False)
    stage = engine_config.effective_stage(file, arithmetic)
    state = state_bytes(shape, arithmetic, stage, ranks, chosen.optimizer, file.offloads_optimizer)

    def memory(split: BatchSize) -> dict[str, int]:
        width, checkpointing = DTYPES[arithmetic].itemsize, settings.gradient_checkpointing
        kept = activation_bytes(shape, split.micro_batch_size, length, width, checkpointing)
        parts = {**state, "activations": kept + head_bytes(shape, split.micro_batch_size * length, width, "cuda")}
        return {**parts, "total": sum(parts.values())}

    def describe(split: BatchSize) -> dict[str, Any]:
        total = memory(split)["total"]
        return {
            "micro_batch_size": split.micro_batch_size,
            "accumulation_steps": split.accumulation_steps,
            "memory_bytes": total,
            "fits": total <= USABLE_MEMORY_SHARE * card.memory_gib * 2**30 if card else None,
        }

    notes = [notice, chosen.step_size_warning(step_positions)]
    timing, seconds = None, None
    if card and arithmetic == "fp32":
        notes.append(f"there is no rate for the {card_name} in fp32, and so no time")
    elif card:
        notes.append(
            f"no rate has been measured on the {card_name}; the time assumes {ASSUMED_PEAK_SHARE:.0%} of its peak"
        )
        padding = fills.get("packed", 1) / fills.get(settings.batching, 1)
        timing = step_time(
            shape,
            card,
            positions=size.rows_per_rank * length * padding,
            context=context,
            micro_batches=math.ceil(size.accumulation_steps * padding),
            compiled=stage < 3,
            checkpointing=settings.gradient_checkpointing,
        )
        seconds = steps * timing.seconds if steps else None
        if timing.host_seconds > timing.device_seconds:
            notes.append("the card would wait for the host: raise --micro-batch-size, or --tokens-per-step")
    return {
        "parameters": shape.parameters,
        "ranks": ranks,
        "rows_per_step": size.rows_per_step,
        "tokens_per_step": step_positions,
        "batch": size.describe(),
        "splits": [describe(split) for split in splits(size.rows_per_step, ranks)],
        "optimizer": chosen.optimizer,
        "lr": chosen.peak_rate(step_positions),
        "steps": steps,
        "precision": arithmetic,
        "stage": stage,
        "reductions_per_step": 1 if precision.has_fp32_weights(arithmetic) else size.accumulation_steps,
        "fill": fills,
        "memory_bytes": memory(size),
        "step_time": asdict(timing) if timing else None,
        "estimated_seconds": seconds,
        "estimated_cost": seconds / 3600 * settings.price_per_hour if seconds and settings.price_per_hour else None,
        "notes": list(filter(None, notes)),
    }
