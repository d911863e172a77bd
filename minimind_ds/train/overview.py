"""What a run is about to do: as a few lines for the user, and in full for run.json."""

from __future__ import annotations

from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from minimind_ds import __version__
from minimind_ds.config.precision import low_precision_sum_warning
from minimind_ds.train import device as devices
from minimind_ds.train.cluster import Cluster
from minimind_ds.train.job import Job
from minimind_ds.train.memory import MemoryGuard


def summary(job: Job, memory: MemoryGuard, cluster: Cluster) -> dict[str, str]:
    shape, data, recipe, settings = job.origin.shape, job.data, job.recipe, job.settings
    steps = recipe.estimated_steps(data.train.targets, job.steps_per_epoch)
    start = f", from {settings.init_from}" if settings.init_from else ""
    unit = "conversations" if data.train.store.kind == "chat" else "documents"
    extras = [memory.model.path.describe()]
    extras += ["gradient checkpointing"] * memory.model.gradient_checkpointing + [
        "offload"
    ] * job.file.offloads_optimizer
    return {
        "model": f"{shape.parameters:,} parameters, {shape.layers} layers, vocabulary {shape.vocab_size:,}{start}",
        "data": f"{data.train.count:,} {unit}, {data.train.targets:,} target tokens; "
        f"{data.valid.targets if data.valid else 0:,} held out",
        "batch": f"{memory.size.describe()}; {settings.batching}, {job.tokens_per_step:,} positions",
        "recipe": f"{recipe.optimizer}, rate {recipe.peak_rate(job.tokens_per_step):.3g}, {recipe.schedule}, "
        f"{recipe.warmup_steps} warm-up steps of {'' if recipe.length_unit == 'steps' else 'about '}{steps:,}",
        "engine": f"ZeRO-{job.stage} on {devices.name(cluster.device)}, {job.precision}, {', '.join(extras)}",
    }


def warnings(job: Job, memory: MemoryGuard) -> list[str]:
    found = [
        job.recipe.step_size_warning(job.tokens_per_step),
        low_precision_sum_warning(job.file, job.precision, memory.size.accumulation_steps),
    ]
    return [*job.data.notes(), *filter(None, found)]


def resolved(job: Job, memory: MemoryGuard, cluster: Cluster, engine_config: dict[str, Any]) -> dict[str, Any]:
    settled = {
        **asdict(job.recipe),
        "seed": job.sampler.seed,
        "max_seq_len": job.max_seq_len,
        "tokens_per_step": job.tokens_per_step,
        "micro_batch_size": memory.size.micro_batch_size,
        "accumulation_steps": memory.size.accumulation_steps,
        "precision": job.precision,
        "compile": memory.model.path.compiled,
        "gradient_checkpointing": memory.model.gradient_checkpointing,
    }
    return {
        "summary": summary(job, memory, cluster),
        "settings": job.settings.model_dump(mode="json") | settled,
        "deepspeed_config": engine_config,
        "model": asdict(job.origin.shape),
        "ranks": cluster.size,
        "device": devices.name(cluster.device),
        "data_fingerprint": job.data.train.store.fingerprint,
        "tokenizer_fingerprint": job.origin.tokenizer.fingerprint,
        "versions": {"minimind-ds": __version__, **{name: version(name) for name in ("torch", "deepspeed")}},
    }
