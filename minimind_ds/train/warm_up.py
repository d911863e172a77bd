"""Before step 1: check the attention kernel, compile, and find a micro-batch that fits.

All of it runs before `deepspeed.initialize`, where a failure on one rank leaves no collective half done.
"""

from __future__ import annotations

import gc

import torch

from minimind_ds.config.precision import has_fp32_weights
from minimind_ds.data.collate import MicroBatch, collate
from minimind_ds.data.layout import Layout
from minimind_ds.errors import RunError
from minimind_ds.model import attention
from minimind_ds.model.activations import activation_bytes
from minimind_ds.model.transformer import Transformer, initial_weights
from minimind_ds.train import device as devices
from minimind_ds.train.cluster import Cluster
from minimind_ds.train.console import Console
from minimind_ds.train.job import Job
from minimind_ds.train.memory import NOTHING_LEFT, MemoryGuard, state_bytes
from minimind_ds.train.signals import StopRequest


def ready_model(job: Job, cluster: Cluster, console: Console, stop: StopRequest) -> MemoryGuard:
    """The model, with weights that are yet to be loaded, inside the guard that holds its micro-batch size."""
    shape, device = job.origin.shape, cluster.device
    model = Transformer(shape, initial_weights(shape, 0))
    model.to(device, torch.float32 if has_fp32_weights(job.precision) else devices.DTYPES[job.precision])
    model.gradient_checkpointing = job.settings.gradient_checkpointing
    if job.settings.compile and job.stage == 3:
        console.say("note: ZeRO stage 3 runs uncompiled, since it gathers weights inside each block")
    _set_path(model, job, device, job.settings.compile and job.stage < 3, console)
    limit = job.settings.memory_limit
    limit = limit * devices.total_memory(device, cluster.local_size) if limit <= 1 else limit
    guard = MemoryGuard(model, job.size, min(cluster.gather(int(limit))), console.warn)
    cluster.together(lambda: _fit(guard, job, cluster, console, stop))
    choices = cluster.gather((guard.size.micro_batch_size, model.gradient_checkpointing))
    guard.adopt(min(rows for rows, _ in choices), any(on for _, on in choices), "another rank has less memory")
    return guard


def _set_path(model: Transformer, job: Job, device: torch.device, compiled: bool, console: Console) -> None:
    shape, dtype = model.shape, devices.DTYPES[job.precision]
    model.kernel = attention.fastest(device, dtype, compiled)
    if model.kernel is not attention.plain:
        model.kernel, problem = attention.checked(
            model.kernel, device, dtype, shape.heads, shape.kv_heads, shape.head_dim
        )
        if problem:
            console.warn(problem)
    model.set_compiled(compiled, dynamic=False if job.settings.batching == "packed" else None)


def _fit(guard: MemoryGuard, job: Job, cluster: Cluster, console: Console, stop: StopRequest) -> None:
    model, device = guard.model, cluster.device
    parts = state_bytes(
        model.shape, job.precision, job.stage, cluster.size, job.recipe.optimizer, job.file.offloads_optimizer
    )
    # The trial holds the weights and one gradient. The engine adds the rest.
    yet_to_come = max(0, sum(parts.values()) - 2 * sum(p.numel() * p.element_size() for p in model.parameters()))
    if model.compiled:
        console.say("compiling the model (--no-compile skips this)")
    while True:
        stop.raise_if_requested()
        rows, in_use = guard.size.micro_batch_size, devices.release_memory(device)
        activations = activation_bytes(
            model.shape, rows, job.max_seq_len, devices.DTYPES[job.precision].itemsize, model.gradient_checkpointing
        )
        # A trial that is hopeless by arithmetic is not made: on a CPU it could get the process killed.
        if guard.watch(in_use + activations + yet_to_come):
            continue
        try:
            _try_micro_batch(model, collate(Layout([], rows, job.max_seq_len), job.data.train).to(device), job)
        except Exception as error:
            if devices.is_out_of_memory(error):
                if not guard.shrink("out of memory"):
                    raise RunError(f"out of memory with one row and gradient checkpointing. {NOTHING_LEFT}") from None
            elif model.compiled:
                cause = f"{type(error).__name__}: {str(error).strip().splitlines()[0][:200]}"
                console.warn(f"torch.compile failed ({cause}); going on uncompiled. `minimind-ds doctor` has the fix.")
                _set_path(model, job, device, False, console)
            else:
                raise
        else:
            if not guard.watch(devices.take_peak_memory(device) + yet_to_come):
                return
        finally:
            model.zero_grad()
        gc.collect()  # a traceback keeps the failed trial's activations


def _try_micro_batch(model: Transformer, batch: MicroBatch, job: Job) -> None:
    """Full rows, each one document, are the worst case for every kernel."""
    with devices.autocast(batch.inputs.device, job.precision if job.precision == "bf16" else "fp32"):
        loss = model(*batch._replace(targets=batch.inputs.clone()))
    loss.backward()
