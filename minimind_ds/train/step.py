"""One optimizer step: accumulate this rank's micro-batches, agree with the other ranks, update."""

from __future__ import annotations

import gc
import math
import time
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from minimind_ds.data.sample.collate import MicroBatch, batch_of, collate
from minimind_ds.data.sample.layout import FILLER_WIDTH, split
from minimind_ds.data.sample.sampler import Step
from minimind_ds.errors import Paused
from minimind_ds.objectives.objective import LOSS, Objective
from minimind_ds.runs.schedule import Schedule
from minimind_ds.runs.state import RunState
from minimind_ds.runtime import device as devices
from minimind_ds.runtime.cluster import Cluster
from minimind_ds.runtime.signals import StopRequest
from minimind_ds.train.engine.engine import Engine
from minimind_ds.train.loader import StepBatches, StepLoader
from minimind_ds.train.memory import MemoryGuard


@dataclass(frozen=True)
class StepResult:
    """What a step did. But for the timings, it is the same on all ranks."""

    step: Step
    means: dict[str, float]  # the objective's loss and metrics
    longest_segment: int
    rate: float
    grad_norm: float | None  # before clipping; None if it was not finite, and so changed no weight
    loss_scale: float | None
    fill: float
    memory_bytes: int
    seconds: float
    data_wait_seconds: float
    communication_seconds: float
    sent_bytes: int
    stop_requested: bool
    save_requested: bool

    @property
    def is_skipped(self) -> bool:
        return self.grad_norm is None


class RankReport(NamedTuple):
    """What each rank tells the others before the update, beside the objective's sums."""

    squared_norm: float
    abandoned: bool  # a stop request cut its share short
    wants_stop: bool
    wants_save: bool
    micro_batch_size: int
    checkpointing: bool
    peak_memory: int
    longest_segment: int
    has_next_step: bool  # whether it could read its share of that


class Stepper:
    """Takes steps. Every rank has one, and they call `run` together."""

    def __init__(
        self,
        engine: Engine,
        objective: Objective,
        loader: StepLoader,
        memory: MemoryGuard,
        cluster: Cluster,
        stop: StopRequest,
    ) -> None:
        self._engine = engine
        self._objective = objective
        self._loader = loader
        self._memory = memory
        self._cluster = cluster
        self._stop = stop
        self._abandoned = False
        self._all_have_next_step = False

    def run(self, state: RunState, schedule: Schedule, wants_save: bool) -> StepResult:
        """The step after `state`. If a stop request cuts it short, it raises `Paused` with no weight changed."""
        began = time.perf_counter()
        self._engine.traffic.begin_step()
        share = self._planned_batches(state)
        data_wait = time.perf_counter() - began
        share = self._prepared(share, state.step)
        denominator = self._objective.denominator(share.step)

        scaler = self._engine.loss_scaler()
        while True:
            reports, sums = self._reduce_gradient(share, denominator, wants_save)
            means = {name: total / denominator for name, total in sums.items()} | share.step.metrics
            rate = schedule.rate(state, self._objective.watch.signed_metric(means))
            may_be_the_scale = self._engine.loss_scale_can_fall() and math.isfinite(sums[LOSS])
            grad_norm = self._engine.update(rate, state.updates, sum(report.squared_norm for report in reports))
            # An overflow in fp16 has lowered the loss scale. The step is taken again, so that its data is not lost.
            if grad_norm is not None or not may_be_the_scale:
                break
        if grad_norm is None:
            self._engine.restore_loss_scaler(scaler)  # the scale was not to blame
        if schedule.recipe.average_weights and state.updates and schedule.is_over(state.moved_past(share.step)):
            self._engine.take_average()
        peak_memory = self._follow_memory(reports)
        sent_bytes, communication = self._engine.traffic.end_step()
        return StepResult(
            step=share.step,
            means=means,
            longest_segment=max(report.longest_segment for report in reports),
            rate=rate,
            grad_norm=grad_norm,
            loss_scale=self._engine.loss_scaler().get("cur_scale"),
            fill=share.fill,
            memory_bytes=peak_memory,
            seconds=time.perf_counter() - began,
            data_wait_seconds=data_wait,
            communication_seconds=communication if self._cluster.size > 1 else 0.0,
            sent_bytes=sent_bytes,
            stop_requested=any(report.wants_stop for report in reports),
            save_requested=any(report.wants_save for report in reports),
        )

    def _reduce_gradient(
        self, share: StepBatches, denominator: int, wants_save: bool
    ) -> tuple[list[RankReport], dict[str, float]]:
        """Returns every rank's report, and the objective's sums over all ranks."""
        with self._engine.accumulating():
            own_sums = self._accumulate_within_memory(share, denominator)

        # The step's one wait for the device.
        terms = [self._engine.squared_norm(), *own_sums.values()]
        squared_norm, *values = devices.read_sums(terms, meanwhile=self._loader.work_ahead)
        report = self._report(squared_norm, wants_save, share.longest_segment)
        with self._engine.traffic.waiting(on_host=True):
            reports, sums = self._cluster.exchange(report, dict(zip(own_sums, values, strict=True)))
        if any(report.abandoned for report in reports):
            raise Paused
        self._all_have_next_step = all(report.has_next_step for report in reports)
        return reports, sums

    def _planned_batches(self, state: RunState) -> StepBatches:
        """Only the rank that reads a damaged part of the store finds it, but all must stop and save together.

        Usually the ranks have told each other already. A message now would wait behind the whole of the last update.
        """
        request = state.position, self._memory.size, state.guard.ranges_to_skip
        is_known = self._all_have_next_step and self._loader.expects(*request)
        with nullcontext() if is_known else self._cluster.failing_together():
            return self._loader.take(*request)

    def _prepared(self, planned: StepBatches, steps_done: int) -> StepBatches:
        numbered = replace(planned.step, steps_done=steps_done)
        step = self._objective.prepare(numbered, self._engine.model_copy)
        if step is numbered:
            return planned
        self._engine.await_weights()  # so that the wait is counted, and the message below finds the link free
        with self._cluster.failing_together():
            return self._loader.batches_of(step, self._memory.size)

    def _accumulate_within_memory(self, share: StepBatches, denominator: int) -> dict[str, Tensor]:
        """If memory runs out, and no collective is under way, redo this rank's share in smaller micro-batches."""
        batches, examples = share.batches, share.step.readable
        while True:
            self._engine.set_gradient_checkpointing(self._memory.checkpointing)
            try:
                return self._accumulate(batches, denominator)
            except (RuntimeError, MemoryError) as error:
                can_redo = self._engine.ranks_run_freely and devices.is_out_of_memory(error)
                if not can_redo or not self._memory.shrink("out of memory"):
                    raise
            self._engine.discard_gradient()
            self._engine.drop_cuda_graph()
            gc.collect()
            devices.release_memory(self._cluster.device)
            size = self._memory.size.in_narrower_rows(share.step.narrowing)
            smaller = split(share.layouts, size.micro_batch_size * examples.max_seq_len)
            batches = [collate(layout, examples, share.step.style) for layout in smaller]

    def _accumulate(self, batches: list[MicroBatch], denominator: int) -> dict[str, Tensor]:
        """Returns the objective's sums, each as [micro-batches]."""
        each_batch = []
        for number, batch in enumerate(batches, 1):
            is_last = number == len(batches)
            if not self._stop.reason:
                each_batch.append(self._engine.accumulate(batch, denominator, is_last))
                continue
            # A step may take longer than a launcher waits. Tiny filler keeps the ranks' collectives matched.
            self._abandoned = True
            self._engine.drop_cuda_graph()
            with torch.compiler.set_stance("force_eager"):
                each_batch.append(self._engine.accumulate(batch_of([], 1, FILLER_WIDTH), denominator, is_last))
            if self._engine.ranks_run_freely:
                break
        return {name: torch.stack([sums[name] for sums in each_batch]) for name in each_batch[0]}

    def _report(self, squared_norm: float, wants_save: bool, longest_segment: int) -> RankReport:
        return RankReport(
            squared_norm=squared_norm,
            abandoned=self._abandoned,
            wants_stop=bool(self._stop.reason),
            wants_save=wants_save,
            micro_batch_size=self._memory.size.micro_batch_size,
            checkpointing=self._memory.checkpointing,
            peak_memory=self._engine.take_peak_memory(),
            longest_segment=longest_segment,
            has_next_step=self._cluster.size == 1 or self._loader.next_is_sound(),
        )

    def _follow_memory(self, reports: list[RankReport]) -> int:
        """All ranks shrink to what the fullest one needs. Returns its peak."""
        rows = min(report.micro_batch_size for report in reports)
        checkpointing = any(report.checkpointing for report in reports)
        self._memory.adopt(rows, checkpointing, "another rank ran out of memory")
        peak = max(report.peak_memory for report in reports)
        if self._memory.shrink_if_over_limit(peak):
            self._engine.drop_cuda_graph()
            devices.release_memory(self._cluster.device)
        return peak
