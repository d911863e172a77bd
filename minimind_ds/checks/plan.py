"""What a run would do, worked out without training."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, get_args

import torch

from minimind_ds.checks import estimates
from minimind_ds.checks.estimates import ASSUMED_PEAK_SHARE, StepTime, step_time
from minimind_ds.checks.machines import Machines
from minimind_ds.config.batch import BatchSize
from minimind_ds.config.kinds import KINDS
from minimind_ds.config.precision import has_fp32_weights
from minimind_ds.config.settings import Batching, JobSettings
from minimind_ds.config.units import show_count, show_rate, show_seconds
from minimind_ds.data.sample.layout import fill, lay_out
from minimind_ds.data.sample.sampler import RowOrder
from minimind_ds.data.store.cache import Cache
from minimind_ds.errors import InputError
from minimind_ds.model.folder import open_model
from minimind_ds.recipe.recipe import LENGTH_UNITS
from minimind_ds.recipe.sizing import Epoch
from minimind_ds.recipe.stages import Base
from minimind_ds.runs.inputs import find_starting_model, stated_shape, with_code
from minimind_ds.runs.merge import Merged, Stated, merge
from minimind_ds.runs.method import Method
from minimind_ds.runs.prompt_data import trains_on_prompts
from minimind_ds.runs.resolve import Hardware, Job, resolve, rules_for
from minimind_ds.runs.spec import read_and_resolve
from minimind_ds.runs.statistics import RunStatistics
from minimind_ds.runtime.cards import Card
from minimind_ds.runtime.torch_build import cpu_requested
from minimind_ds.zero import batch

Say = Callable[[str], None]

SAMPLED_STEPS = 50
USABLE_MEMORY_SHARE = 0.8
ASSUMED_EPOCH_TOKENS = 100_000_000


def splits(rows_per_step: int, ranks: int) -> list[BatchSize]:
    """Micro-batches from one row up to a rank's whole share, by powers of two."""
    caps = [1 << power for power in range(batch.ceil_div(rows_per_step, ranks).bit_length() + 1)]
    sizes = [BatchSize(rows_per_step, cap, ranks) for cap in caps]
    return list({size.micro_batch_size: size for size in sizes}.values())


def _job(merged: Merged, hardware: Hardware, cache: Cache) -> tuple[Job, RowOrder | None]:
    """Without data there is no sampler, and the job is for text."""
    settings = merged.settings
    method = Method.choose(settings, on_prompts=trains_on_prompts(settings, cache))
    if settings.data:
        spec = read_and_resolve(merged, hardware, cache, find_starting_model(merged, cache, None, method), method)
        return spec.job, spec.sampler
    try:
        method = method.for_data(["text"], settings, from_model=True)
    except InputError:
        raise InputError("this plan needs --data, since its steps go by pairs or prompts") from None
    base, teacher = (open_model(name) if name else None for name in (settings.init_from, method.objective.teacher_name))
    shape = stated_shape(settings, settings.model, base, None)
    stats = RunStatistics(
        shape=with_code(shape.with_vocabulary(shape.vocab_size + (settings.add_tokens or 0)), settings, base),
        method=method,
        epoch=_assumed_epoch(settings),
        base=Base.from_notes(base.trained) if base else None,
        teacher=teacher.shape if teacher else None,
    )
    return resolve(rules_for(merged, stats), hardware), None


def _assumed_epoch(settings: JobSettings) -> Epoch:
    """Without data, a plan assumes full rows of text."""
    length = settings.max_seq_len or KINDS["text"].max_seq_len
    return Epoch(ASSUMED_EPOCH_TOKENS // length, ASSUMED_EPOCH_TOKENS // length * length, length)


def _context_and_fills(job: Job, sampler: RowOrder | None) -> tuple[float, dict[str, float]]:
    """Measures both from the first steps. Without data, every row is taken to be one document."""
    if sampler is None or job.method.objective.reply_budget:
        return job.config.max_seq_len / 2, {}
    steps = list(itertools.islice(sampler.epoch_steps(job.size.rows_per_step), SAMPLED_STEPS))
    fills = {}
    for mode in get_args(Batching):
        layouts = [lay_out(step.rows, job.size, mode, job.config.max_seq_len) for step in steps]
        fills[mode] = statistics.harmonic_mean(list(map(fill, layouts)))
    return statistics.mean(step.context for step in steps), fills


def _memory(job: Job, split: BatchSize, checkpointing: bool) -> dict[str, int]:
    parts = job.memory_estimate.state_bytes()
    parts["activations"] = job.memory_estimate.activation_bytes(split.micro_batch_size, checkpointing, "cuda")
    return {**parts, "total": sum(parts.values())}


def _describe_split(job: Job, split: BatchSize, checkpointing: bool, card: Card | None) -> dict[str, Any]:
    total = _memory(job, split, checkpointing)["total"]
    return {
        "micro_batch_size": split.micro_batch_size,
        "accumulation_steps": split.accumulation_steps,
        "memory_bytes": total,
        "fits": total <= USABLE_MEMORY_SHARE * card.memory_gib * 2**30 if card else None,
    }


def make_plan(given: Stated, say: Say, machines: Machines) -> dict[str, Any]:
    """The figures of `plan --json`, for the settings that are `given`."""
    card, card_name, merged = machines.card, machines.card_name, merge(given)
    settings, file, cache = merged.settings, merged.file, Cache(merged.settings, say)
    native_formats = ["fp16"] if card and not card.has_bf16 else ["bf16", "fp16"]
    memory_limit = int(USABLE_MEMORY_SHARE * card.memory_gib * 2**30) if card else None
    is_for_a_cpu = not card and (cpu_requested() or not torch.cuda.is_available())
    ranks = machines.ranks or batch.implied_ranks(file) or machines.nodes
    if ranks % machines.nodes:
        raise InputError(f"{machines.nodes} nodes cannot share {ranks} GPUs evenly. --ranks counts those of all nodes.")
    hardware = Hardware(ranks, native_formats, "cuda", memory_limit, is_for_a_cpu)
    job, sampler = _job(merged, hardware, cache)
    shape, objective = job.memory_estimate.shape, job.method.objective
    size, schedule, checkpointing = job.size, job.schedule, settings.gradient_checkpointing
    context, fills = _context_and_fills(job, sampler)
    steps = schedule.total_steps if sampler or schedule.recipe.length_unit != "epochs" else None

    notes = [job.precision_notice, *(job.warnings if steps else [])]
    if not steps and batch.step_is_auto(file, settings):
        notes.append(f"the step and the learning rate assume {show_count(ASSUMED_EPOCH_TOKENS)} tokens an epoch")
    if job.fits_micro_batch and not card:
        notes.append("the micro-batch depends on the card's memory: give --card")
    timing: StepTime | None = None
    if machines.step_seconds:
        timing = StepTime(machines.step_seconds * size.rows_per_rank / (size.rows_per_step * size.rows_each), 0, 0)
    elif card and job.config.precision == "fp32":
        notes.append(f"there is no speed figure for the {card_name} in fp32, and so no time")
    elif card and objective.reply_budget:
        notes.append(f"there is no time for {objective.name}: it depends on how long the replies turn out")
    elif card:
        notes.append(
            f"assuming {card.measured_share:.0%} of the {card_name}'s peak, which the 26M model has reached on it"
            if card.measured_share
            else f"there is no measured speed for the {card_name}: assuming {ASSUMED_PEAK_SHARE:.0%} of its peak"
        )
        over_packed = fills.get("packed", 1) / fills.get(settings.batching, 1)
        timing = step_time(
            shape,
            card,
            positions=size.rows_per_rank * job.config.max_seq_len * over_packed,
            context=context,
            micro_batches=math.ceil(size.accumulation_steps * over_packed),
            compiled=job.config.zero_stage < 3,
            cuda_graphs=job.suits_cuda_graphs(objective, memory_limit or 0),
            checkpointing=checkpointing,
            frozen=shape if objective.has_reference else job.memory_estimate.frozen,
            adapters_only=job.method.lora is not None,
        )
        if timing.host_seconds > timing.device_seconds:
            flags = "--micro-batch-size" if size.accumulation_steps > 1 else "--tokens-per-step"
            notes.append(f"the card would wait for the host; a larger {flags} would keep it busy")
    communication = None
    if ranks > 1:
        communication = machines.communication(
            job, timing.seconds if timing else None, "cpu" if is_for_a_cpu else "cuda"
        )
        timing = replace(timing, communication_seconds=communication["waiting_seconds"]) if timing else None
        if not machines.link:
            notes.append(
                f"the link is assumed to have {show_rate(communication['link_bytes_per_second'])}: give --link"
            )
        if not timing and not job.compression:
            notes.append("the compression depends on how long a step takes: give --card or --step-time")
    seconds = steps * timing.seconds if steps and timing else None
    ways = splits(size.rows_per_step, size.ranks)
    return {
        "parameters": shape.parameters,
        "active_parameters": shape.active_parameters,
        "trainable_parameters": job.memory_estimate.trainable,
        "objective": objective.name,
        "ranks": size.ranks,
        "rows_per_step": size.rows_per_step,
        "tokens_per_step": schedule.tokens_per_step,
        "batch": size.describe(),
        "splits": [_describe_split(job, split, checkpointing, card) for split in ways],
        "optimizer": schedule.recipe.optimizer,
        "lr": schedule.peak_rate,
        "steps": steps,
        "precision": job.config.precision,
        "stage": job.config.zero_stage,
        "reductions_per_step": 1 if has_fp32_weights(job.config.precision) else size.accumulation_steps,
        "fill": fills,
        "memory_bytes": _memory(job, size, checkpointing),
        "communication": communication,
        "step_time": asdict(timing) if timing else None,
        "estimated_seconds": seconds,
        "estimated_cost": seconds / 3600 * settings.price_per_hour if seconds and settings.price_per_hour else None,
        "reasons": job.reasons if steps else [],
        "notes": list(filter(None, notes)),
    }


def plan_for_hours(
    given: Stated, say: Say, machines: Machines, hours: float, data_bytes: float | None
) -> dict[str, Any]:
    """The plan of the run that suits that time, with a `recommendation`. Here --tokens is how many the data has."""
    settings = merge(given).settings
    is_later_stage = settings.lora_rank or settings.teacher or settings.reward or settings.replay_weight
    if is_later_stage or not (data_bytes or estimates.are_text(settings)):
        raise InputError("--hours plans pretraining on text. For the time of any other run, leave it out.")
    corpus: estimates.CorpusSize | None = None
    if settings.tokens:
        corpus = estimates.CorpusSize(settings.tokens)
    elif data_bytes:
        corpus = estimates.CorpusSize.from_bytes(data_bytes)
    elif settings.data:
        corpus = estimates.CorpusSize.of_files(settings.data)
    tokenising = corpus.tokenising_seconds if corpus else 0.0
    seconds = hours * 3600 - tokenising - estimates.START_UP_SECONDS
    if seconds <= 0:
        raise InputError(
            f"--hours {hours:g} leaves no time to train: starting takes about "
            f"{show_seconds(estimates.START_UP_SECONDS)}, and tokenising {show_seconds(tokenising)}. Give more hours, "
            "or `minimind-ds prepare` the data beforehand."
        )

    def planner(model: str | None, tokens: int) -> dict[str, Any]:
        run = {name: value for name, value in given.items() if name not in ("data", "data_weights", *LENGTH_UNITS)}
        run |= {"model": model, "tokens": tokens}
        plan = make_plan(run, say, machines)
        if plan["estimated_seconds"] is None:
            raise InputError(f"--hours needs a speed figure, and there is none for the {machines.card_name} in fp32")
        return plan

    model, tokens = estimates.recommend(settings, planner, seconds, corpus)
    plan = planner(model, tokens)
    if corpus is None:
        plan["notes"].append("tokenising is not counted: give --tokens, --data-size or --data")
    elif plan["estimated_seconds"] < 0.9 * seconds:
        plan["notes"].append(
            f"the data is too little for that time: more than {estimates.MAX_EPOCHS} passes add little"
        )
    if tokens < plan["parameters"] and not settings.init_from:
        plan["notes"].append(
            f"with fewer tokens than parameters it will learn little; about {estimates.TOKENS_A_PARAMETER} a parameter "
            "suit a model"
        )
    plan["recommendation"] = {
        "model": model or settings.init_from or f"{show_count(plan['parameters'])} parameters",
        "tokens": tokens,
        "tokens_per_parameter": tokens / plan["parameters"],
        "data_tokens": round(corpus.tokens) if corpus else None,
        "epochs": tokens / max(1, corpus.tokens) if corpus else None,
        "tokenising_seconds": tokenising if corpus else None,
        "command": estimates.train_command(settings, model, tokens, plan["ranks"], machines.nodes),
    }
    return plan
