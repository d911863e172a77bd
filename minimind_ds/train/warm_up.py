"""Before step 1: compile, check the fast path against the plain one, and find a micro-batch that fits.

All of it runs before `deepspeed.initialize`, where a failure on one rank leaves no collective half done.
"""

from __future__ import annotations

import gc
from dataclasses import replace

import torch

from minimind_ds.config.precision import has_fp32_weights
from minimind_ds.errors import RunError
from minimind_ds.model import attention
from minimind_ds.model.activations import activation_bytes
from minimind_ds.model.transformer import ComputePath, Transformer, initial_weights
from minimind_ds.train import device as devices
from minimind_ds.train import muon
from minimind_ds.train.cluster import Cluster
from minimind_ds.train.console import Console
from minimind_ds.train.job import Job
from minimind_ds.train.memory import NOTHING_LEFT, MemoryGuard, state_bytes
from minimind_ds.train.path_check import PathCheck
from minimind_ds.train.signals import StopRequest


def ready_model(job: Job, cluster: Cluster, console: Console, stop: StopRequest) -> MemoryGuard:
    """The model, with weights that are yet to be loaded, inside the guard that holds its micro-batch size."""
    shape, device = job.origin.shape, cluster.device
    weights = initial_weights(shape, 0)
    check = PathCheck(shape, weights, job.max_seq_len, job.precision)
    model = Transformer(shape, weights)
    del weights
    model.to(device, torch.float32 if has_fp32_weights(job.precision) else devices.DTYPES[job.precision])
    model.gradient_checkpointing = job.settings.gradient_checkpointing
    if job.settings.compile and job.stage == 3:
        console.say("note: ZeRO stage 3 runs uncompiled, since it gathers weights inside each block")
    limit = job.settings.memory_limit
    limit = limit * devices.total_memory(device, cluster.local_size) if limit <= 1 else limit
    guard = MemoryGuard(model, job.size, min(cluster.gather(int(limit))), console.warn)
    cluster.together(lambda: _choose_path(guard, check, job, cluster, console, stop))
    choices = cluster.gather((guard.size.micro_batch_size, model.gradient_checkpointing))
    guard.adopt(min(rows for rows, _ in choices), any(on for _, on in choices), "another rank has less memory")
    return guard


def paths_to_try(device: torch.device, dtype: torch.dtype, compiled: bool, fixed_shape: bool) -> list[ComputePath]:
    """From the fastest to the plain one."""
    fastest = ComputePath(attention.fastest(device, dtype, compiled), compiled, True, fixed_shape)
    paths = [
        fastest,
        fastest.uncompiled(),
        replace(fastest, kernel=attention.plain, compiled=False),
        ComputePath(fixed_shape=fixed_shape),
    ]
    return list(dict.fromkeys(paths))


def muon_dtype(job: Job, device: torch.device, console: Console) -> torch.dtype:
    """The type for Muon's matmuls: the run's own, if it passes the check."""
    dtype = devices.DTYPES[job.precision]
    if job.recipe.optimizer != "muon" or dtype == torch.float32 or (dtype, device.type) == (torch.float16, "cpu"):
        return torch.float32
    error = muon.relative_error(device, dtype)
    if error < muon.MAX_RELATIVE_ERROR:
        return dtype
    console.warn(f"Muon's update in {job.precision} failed its check (relative error {error:.2g}); going on in fp32")
    return torch.float32


def _choose_path(
    guard: MemoryGuard, check: PathCheck, job: Job, cluster: Cluster, console: Console, stop: StopRequest
) -> None:
    compiled = job.settings.compile and job.stage < 3
    paths = paths_to_try(cluster.device, devices.DTYPES[job.precision], compiled, job.settings.batching == "packed")
    if compiled:
        console.say("compiling the model (--no-compile skips this)")
    for path, fallback in zip(paths, [*paths[1:], None], strict=True):
        guard.model.use(path)
        problem = _fit(guard, check, job, cluster, stop)
        if problem is None:
            return
        if fallback is None:
            raise RunError(f"even the plain path {problem}. `minimind-ds doctor` may name the cause.")
        if path.compiled:
            console.warn(f"torch.compile {problem}; going on uncompiled. `minimind-ds doctor` may have the fix.")
        elif path.kernel is not fallback.kernel:
            console.warn(f"the {path.kernel.__name__} attention kernel {problem}; using the plain kernel")
        else:
            console.warn(f"the chunked loss {problem}; computing all logits at once")


def _fit(guard: MemoryGuard, check: PathCheck, job: Job, cluster: Cluster, stop: StopRequest) -> str | None:
    """Shrink the micro-batch until it fits. Returns what is wrong with the model's path, if anything."""
    model, device = guard.model, cluster.device
    parts = state_bytes(
        model.shape, job.precision, job.stage, cluster.size, job.recipe.optimizer, job.file.offloads_optimizer
    )
    # The trial holds the weights and one gradient. The engine adds the rest.
    yet_to_come = max(0, sum(parts.values()) - 2 * sum(p.numel() * p.element_size() for p in model.parameters()))
    if device.type == "cpu":
        yet_to_come -= 4 * model.shape.parameters  # the check's own gradient is gone by then
    while True:
        stop.raise_if_requested()
        gc.collect()  # a traceback keeps a failed trial's activations
        rows, in_use = guard.size.micro_batch_size, devices.release_memory(device)
        activations = activation_bytes(
            model.shape, rows, job.max_seq_len, devices.DTYPES[job.precision].itemsize, model.gradient_checkpointing
        )
        # A trial that is hopeless by arithmetic is not made: on a CPU it could get the process killed.
        if guard.watch(in_use + activations + yet_to_come):
            continue
        try:
            # Among changing shapes, a single row is compiled apart. That should not happen, unchecked, in mid-run.
            heights = [rows] if model.path.fixed_shape or not model.path.compiled else [rows, 1]
            errors = [check.error(model, height) for height in heights]
        except Exception as failure:  # whatever stops a fast path, a plainer one may work
            if not devices.is_out_of_memory(failure):
                first_line = str(failure).strip().partition("\n")[0]
                return f"failed ({type(failure).__name__}: {first_line[:200]})"
            if not guard.shrink("out of memory"):
                raise RunError(f"out of memory with one row and gradient checkpointing. {NOTHING_LEFT}") from None
            continue
        for error in errors:
            if not error < check.tolerance:
                return f"failed the check against the plain path on the CPU (relative error {error:.2g})"
        if not guard.watch(devices.take_peak_memory(device) + yet_to_come):
            return None
