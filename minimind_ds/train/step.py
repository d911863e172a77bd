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
        with engine.accumulating():
            loss_sum = self._accumulate_within_memory(work)
            reduction = devices.Stopwatch(device)
        reduction.stop()
        # The step's one wait for the device.
        own_loss, own_squared_norm = devices.read([loss_sum, engine.squared_norm()])
        exchange_began = time.perf_counter()
        ranks = self.cluster.exchange(
            loss=own_loss,
            squared_norm=own_squared_norm,
            abandoned=self._abandoned,
            stop=bool(self.stop.reason),
            save=wants_save,
            rows=self.memory.size.micro_batch_size,
            checkpointing=self.memory.model.gradient_checkpointing,
            peak=devices.take_peak_memory(device),
        )
        if any(ranks["abandoned"]):
            return None
        communication = reduction.seconds() + time.perf_counter() - exchange_began if self.cluster.size > 1 else 0.0
        loss, peak = sum(ranks["loss"]) / work.step.targets, int(max(ranks["peak"]))
        scale_can_fall = engine.loss_scale_can_fall()
        grad_norm = engine.update(rate, updates_done, sum(ranks["squared_norm"]))
        self.memory.adopt(int(min(ranks["rows"])), any(ranks["checkpointing"]), "another rank ran out of memory")
        if self.memory.watch(peak):
            devices.release_memory(device)
        scale_skip = grad_norm is None and scale_can_fall and math.isfinite(loss)
        return Outcome(loss, grad_norm, scale_skip, peak, communication, any(ranks["stop"]), any(ranks["save"]))

    def _accumulate_within_memory(self, work: Work) -> torch.Tensor:
        """If memory runs out, and no collective is under way, redo this rank's share in smaller micro-batches."""
        batches = work.batches
        while True:
            try:
                return self._accumulate(batches, work.step.targets)
            except (RuntimeError, MemoryError) as error:
                can_redo = self.engine.ranks_run_freely and devices.is_out_of_memory(error)
                if not (can_redo and self.memory.shrink("out of memory")):
                    raise
            self.engine.discard_gradient()
            gc.collect()
            devices.release_memory(self.cluster.device)
            smaller = split(work.layouts, self.memory.size.micro_batch_size * self.documents.max_seq_len)
            batches = [collate(layout, self.documents) for layout in smaller]

    def _accumulate(self, batches: list[MicroBatch], step_targets: int) -> torch.Tensor:
        total = torch.zeros((), dtype=torch.float64, device=self.cluster.device)
        for number, batch in enumerate(batches, 1):
            if not self.stop.reason:
                total += self.engine.accumulate(batch, step_targets, number == len(batches))
                continue
            # A step may take longer than a launcher waits. Tiny filler keeps the ranks' collectives matched.
            self._abandoned = True
            filler = collate(Layout([], 1, FILLER_WIDTH), self.documents)
            with torch.compiler.set_stance("force_eager"):
                self.engine.accumulate(filler, step_targets, number == len(batches))
            if self.engine.ranks_run_freely:
                break
        return total
