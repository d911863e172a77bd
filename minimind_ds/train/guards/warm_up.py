"""Before step 1: compile, check the fast path against the plain one, and find a micro-batch that fits.

All of it runs before `deepspeed.initialize`, where a failure on one rank leaves no collective half done.
"""

from __future__ import annotations

import gc
from dataclasses import dataclass, replace

import torch

from minimind_ds.config.precision import Precision, has_fp32_weights
from minimind_ds.errors import RunError, first_line
from minimind_ds.model import attention
from minimind_ds.model.transformer import ComputePath, Transformer
from minimind_ds.objectives.frozen import SeparateModel
from minimind_ds.objectives.objective import Objective
from minimind_ds.recipe.optimizers import OPTIMIZERS
from minimind_ds.runs.footprint import Footprint
from minimind_ds.runtime import device as devices
from minimind_ds.runtime.cluster import Cluster
from minimind_ds.runtime.signals import StopRequest
from minimind_ds.train.engine import muon
from minimind_ds.train.guards.path_check import PathCheck, decoding_disagreement, trial_weights
from minimind_ds.train.logs.console import Console
from minimind_ds.train.memory import NOTHING_LEFT, MemoryGuard


def paths_to_try(
    device: torch.device, precision: Precision, compiled: bool, fixed_shape: bool, head_dim: int
) -> list[ComputePath]:
    """From the fastest to the plain one."""
    kernel = attention.fastest(device, devices.DTYPES[precision], compiled, head_dim)
    fastest = ComputePath(kernel, compiled, chunked_head=True, fixed_shape=fixed_shape)
    paths = [
        fastest,
        fastest.uncompiled(),
        replace(fastest, kernel=attention.plain, compiled=False),
        ComputePath(fixed_shape=fixed_shape),
    ]
    return list(dict.fromkeys(paths))


@dataclass(frozen=True)
class WarmUp:
    """The trials before step 1. They leave `memory` with a setting that fits every rank."""

    footprint: Footprint
    objective: Objective
    memory: MemoryGuard
    cluster: Cluster
    console: Console
    stop: StopRequest

    def ready_model(self, paths: list[ComputePath]) -> Transformer:
        """The model on the first of `paths` that passes. The run's own weights are yet to be loaded."""
        shape, precision = self.footprint.shape, self.footprint.precision
        available = devices.total_memory(self.cluster.device, self.cluster.local_size)
        self.cluster.run_on_all(lambda: self.footprint.require_room(available))
        model = Transformer(shape, trial_weights(shape, self.footprint.lora), lora=self.footprint.lora)
        check = PathCheck(model, self.objective, self.footprint.max_seq_len, precision)
        model.to(self.cluster.device, torch.float32 if has_fp32_weights(precision) else devices.DTYPES[precision])
        if isinstance(frozen := self.objective.frozen, SeparateModel):
            frozen.model.to(self.cluster.device)  # now, so that the memory in use before the first trial includes it
        if paths[0].compiled:
            self.console.say("compiling the model (--no-compile skips this)")
        self.cluster.run_on_all(lambda: self._choose_path(model, check, paths))
        if self.objective.reply_budget:
            self.cluster.run_on_all(lambda: self._check_decoding(model))
        rows = min(self.cluster.gather(self.memory.size.micro_batch_size))
        checkpointing = any(self.cluster.gather(self.memory.checkpointing))
        self.memory.adopt(rows, checkpointing, "another rank has less memory")
        return model

    def muon_dtype(self) -> torch.dtype:
        """The type for Muon's matmuls: the run's own, if it passes the check."""
        precision, device = self.footprint.precision, self.cluster.device
        is_slow = precision == "fp16" and device.type == "cpu"
        if not OPTIMIZERS[self.footprint.optimizer].orthogonalises or precision == "fp32" or is_slow:
            return torch.float32
        error = muon.relative_error(device, devices.DTYPES[precision])
        if error < muon.MAX_RELATIVE_ERROR:
            return devices.DTYPES[precision]
        self.console.warn(f"Muon's update in {precision} failed its check (relative error {error:.2g}); using fp32")
        return torch.float32

    def _check_decoding(self, model: Transformer) -> None:
        if problem := decoding_disagreement(model, self.footprint.precision):
            raise RunError(
                f"on this device, the log-probabilities of sampling and of training {problem}, so the run would not "
                "train on what it samples. Try --precision fp32, and `minimind-ds doctor`."
            )

    def _choose_path(self, model: Transformer, check: PathCheck, paths: list[ComputePath]) -> None:
        for path, fallback in zip(paths, [*paths[1:], None], strict=True):
            model.use(path)
            problem = self._fit(model, check)
            if problem is None:
                return
            if fallback is None:
                raise RunError(f"even the plain path {problem}. `minimind-ds doctor` may name the cause.")
            if path.compiled:
                warning = f"torch.compile {problem}; going on uncompiled. `minimind-ds doctor` may have the fix."
            elif path.kernel is not fallback.kernel:
                warning = f"the {path.kernel.__name__} attention kernel {problem}; using the plain kernel"
            else:
                warning = f"the chunked loss {problem}; computing all logits at once"
            self.console.warn(warning)

    def _fit(self, model: Transformer, check: PathCheck) -> str | None:
        """Shrink the micro-batch until it fits. Returns what is wrong with the model's path, if anything."""
        memory, device = self.memory, self.cluster.device
        engine_bytes = self._bytes_that_the_engine_adds()
        while True:
            self.stop.raise_if_requested()
            rows = memory.size.micro_batch_size
            model.gradient_checkpointing = memory.checkpointing
            # A trial that is hopeless by arithmetic is not made: on a CPU it could get the process killed.
            activations = self.footprint.activation_bytes(rows, memory.checkpointing, device.type)
            if memory.shrink_if_over_limit(devices.release_memory(device) + activations + engine_bytes):
                continue
            try:
                problem = check.disagreement(model, rows)
            except Exception as error:  # whatever stops a fast path, a plainer one may work
                if not devices.is_out_of_memory(error):
                    return f"failed ({first_line(error)})"
                if not memory.shrink("out of memory"):
                    raise RunError(f"out of memory with one row and gradient checkpointing. {NOTHING_LEFT}") from None
            else:
                if problem or not memory.shrink_if_over_limit(devices.take_peak_memory(device) + engine_bytes):
                    return problem
            gc.collect()  # a traceback keeps the failed trial's activations

    def _bytes_that_the_engine_adds(self) -> int:
        """To a trial's memory, which has the weights and one gradient already."""
        footprint = self.footprint
        in_trial = footprint.weight_bytes + footprint.gradient_bytes + footprint.frozen_bytes
        added = max(0, sum(footprint.state_bytes().values()) - in_trial)
        if self.cluster.device.type == "cpu":
            added -= 4 * footprint.trainable  # the check's own gradient is gone by then
        return added
