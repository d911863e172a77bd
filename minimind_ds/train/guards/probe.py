"""Compute the loss again on earlier steps' rows. If it is still low, new data is harder; else the model is damaged."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from minimind_ds.config.precision import Precision
from minimind_ds.data.sample.examples import Readable
from minimind_ds.data.sample.packing import each_piece
from minimind_ds.data.sample.sampler import Position, RowOrder, Step
from minimind_ds.job.divergence import StepRange
from minimind_ds.job.state import RunState
from minimind_ds.objectives.objective import Objective, Policy
from minimind_ds.runtime import device as devices
from minimind_ds.runtime.cluster import Cluster
from minimind_ds.train.evaluation import mean_sums
from minimind_ds.train.memory import MemoryGuard

MAX_ROWS = 64


@dataclass(frozen=True)
class Probe:
    """Every rank calls it, and gets the same answer."""

    sampler: RowOrder
    objective: Objective
    model_copy: Policy
    precision: Precision
    memory: MemoryGuard
    cluster: Cluster

    def is_under(self, state: RunState, steps: Sequence[StepRange], bound: float) -> bool:
        """Whether the watched figure's harm is now under `bound` on the rows of any of those earlier `steps`."""
        model = self.model_copy()
        micro_batch_size = self.memory.size.micro_batch_size
        try:
            for earlier in steps:
                step = self._checked_step(earlier.start, min(state.rows_per_step, MAX_ROWS))
                step = replace(step, steps_done=earlier.step - 1)  # a reward may change with the run's progress
                means = mean_sums(model, self.objective, [step], self.cluster, micro_batch_size, self.precision)
                if state.guard.watch.harm(means) <= bound:
                    return True
            return False
        finally:
            del model
            devices.release_memory(self.cluster.device)

    def _checked_step(self, start: Position, rows: int) -> Step:
        """Reading checks the store. If one rank finds damage, all must raise together."""
        with self.cluster.failing_together():
            step = self.sampler.step(start, rows)
            if isinstance(step.examples, Readable):
                for piece in each_piece(step.pieces):
                    step.examples.read(piece)
        return step
