"""One optimizer step: accumulate this rank's micro-batches, agree with the other ranks, update."""

from __future__ import annotations

import gc
import math
import time
from dataclasses import dataclass

import torch

from minimind_ds.data.collate import MicroBatch, collate
from minimind_ds.data.documents import Documents
from minimind_ds.data.layout import FILLER_WIDTH, Layout, split
from minimind_ds.train import device as devices
from minimind_ds.train import zero_internals
from minimind_ds.train.engine import Engine
from minimind_ds.train.feed import Work
from minimind_ds.train.memory import MemoryGuard
from minimind_ds.train.signals import StopRequest


@dataclass(frozen=True)
class Outcome:
    loss: float
    grad_norm: float | None  # None: not finite, and no weight changed
    loss_scale_skip: bool
    memory_bytes: int
    communication_seconds: float
    stop_requested: bool
    save_requested: bool


class Stepper:
    def __init__(self, engine: Engine, memory: MemoryGuard, documents: Documents, stop: StopRequest) -> None:
        self.engine, self.memory, self.documents, self.stop = engine, memory, documents, stop
        self.cluster = engine.cluster
        self._abandoned = False

    def run(self, work: Work, rate: float, updates_done: int, wants_save: bool) -> Outcome | None:
        """None if a stop request cut the step short. Then nothing has changed, and the engine is only fit to save."""
        engine, device = self.engine, self.cluster.device
        if engine.coalesces:
            with engine.deepspeed.coalesce_grad_reduction():
                try:
                    loss_sum = self._accumulate_within_memory(work)
                except BaseException:
                    # Leaving the block reduces what there is, while the other ranks may be in another collective.
                    engine.deepspeed.zero_grad()
                    raise
                computed = self._clock()
        else:
            loss_sum = self._accumulate(work.batches, work.step.targets)
            computed = self._clock()
        own = [
            self._abandoned,
            bool(self.stop.reason),
            wants_save,
            -self.memory.size.micro_batch_size,
            self.memory.model.gradient_checkpointing,
            devices.take_peak_memory(device),
        ]
        table = self.cluster.exchange(own, loss_sum)
        abandoned, stop, save, negative_rows, checkpointing, peak, _ = table.amax(0).tolist()
        if abandoned:
            return None
        communication = self._clock() - computed if self.cluster.size > 1 else 0.0
        loss = float(table[:, -1].sum()) / work.step.targets
        scale_can_fall = zero_internals.loss_scale_can_fall(engine.deepspeed)
        grad_norm = engine.update(rate, updates_done)
        self.memory.adopt(-int(negative_rows), bool(checkpointing), "another rank ran out of memory")
        if self.memory.watch(int(peak)):
            devices.release_memory(device)
        scale_skip = grad_norm is None and scale_can_fall and math.isfinite(loss)
        return Outcome(loss, grad_norm, scale_skip, int(peak), communication, bool(stop), bool(save))

    def _clock(self) -> float:
        # One rank has no communication to time, and so no reason to wait for the device.
        if self.cluster.device.type == "cuda" and self.cluster.size > 1:
            torch.cuda.synchronize()
        return time.perf_counter()

    def _accumulate_within_memory(self, work: Work) -> torch.Tensor:
        """Redo this rank's share in smaller micro-batches. Safe only inside the coalescing block, below stage 3."""
        batches = work.batches
        while True:
            try:
                return self._accumulate(batches, work.step.targets)
            except (RuntimeError, MemoryError) as error:
                can_redo = self.engine.ranks_run_freely and devices.is_out_of_memory(error)
                if not (can_redo and self.memory.shrink("out of memory")):
                    raise
            self.engine.deepspeed.zero_grad()
            gc.collect()
            devices.release_memory(self.cluster.device)
            smaller = split(work.layouts, self.memory.size.micro_batch_size * self.documents.max_seq_len)
            batches = [collate(layout, self.documents) for layout in smaller]

    def _accumulate(self, batches: list[MicroBatch], step_targets: int) -> torch.Tensor:
        # DeepSpeed averages over ranks, and the loss is a mean over the whole step's targets.
        weight = self.cluster.size / step_targets
        total = torch.zeros((), dtype=torch.float64, device=self.cluster.device)
        for number, batch in enumerate(batches, 1):
            self.engine.deepspeed.set_gradient_accumulation_boundary(number == len(batches))
            if not self.stop.reason:
                total += self._backward(batch, weight)
                continue
            # A step may take longer than a launcher waits. Tiny filler keeps the ranks' collectives matched.
            self._abandoned = True
            with torch.compiler.set_stance("force_eager"):
                self._backward(collate(Layout([], 1, FILLER_WIDTH), self.documents), weight)
            if self.engine.ranks_run_freely:
                break
        return total

    def _backward(self, batch: MicroBatch, weight: float) -> torch.Tensor:
        loss_sum = self.engine.deepspeed(*batch.to(self.cluster.device))
        self.engine.deepspeed.backward(loss_sum * weight, scale_wrt_gas=False)
        return loss_sum.detach()
