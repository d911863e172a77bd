"""An objective's figures on validation examples: as a whole, and part by part, which tells a difference from noise."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from minimind_ds.config.batch import IGNORE, BatchSize
from minimind_ds.config.precision import Precision
from minimind_ds.data.sample.collate import MicroBatch, collate
from minimind_ds.data.sample.examples import Examples
from minimind_ds.data.sample.layout import lay_out
from minimind_ds.data.sample.packing import EXAMPLE, LENGTH, pack
from minimind_ds.data.sample.sampler import Position, Sampler, Step
from minimind_ds.errors import Paused
from minimind_ds.model.transformer import Transformer
from minimind_ds.objectives.balance import without_loads
from minimind_ds.objectives.log_probabilities import states_at_targets
from minimind_ds.objectives.objective import LOSS, Objective
from minimind_ds.runtime import device as devices
from minimind_ds.runtime.cluster import Cluster

MIN_PROMPTS_AT_ONCE = 16  # generating is slow in small batches
MAX_PARTS = 48


class _RankReport(NamedTuple):
    stopped: bool


@torch.no_grad()
def mean_sums(
    model: Transformer,
    objective: Objective,
    steps: Iterable[Step],
    cluster: Cluster,
    micro_batch_size: int,
    precision: Precision,
    should_stop: Callable[[], object] = lambda: None,
) -> dict[str, float]:
    """The objective's sums over `steps`, divided by their denominators. Raises `Paused` if any rank was told to stop.

    What `prepare` measures is averaged over the planned rows.
    """
    own_sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), dtype=torch.float64, device=cluster.device))
    figures: dict[str, float] = defaultdict(float)
    rows: dict[str, int] = defaultdict(int)
    denominator = 0
    for planned in steps:
        step = objective.prepare(planned, lambda: model)
        denominator += objective.denominator(step)
        for name, figure in step.figures.items():
            figures[name] += figure * len(planned.rows)
            rows[name] += len(planned.rows)
        size = BatchSize(len(step.rows), micro_batch_size, cluster.size)
        for layout in lay_out(step.rows, size, "packed", step.examples.max_seq_len)[cluster.rank]:
            with devices.autocast(cluster.device, precision):
                sums = objective.sums(model, collate(layout, step.readable).to(cluster.device))
            for name, value in sums.items():
                own_sums[name] += value
        # The ranks leave together, since `prepare` may need them all.
        reports, _ = cluster.exchange(_RankReport(bool(should_stop())), {})
        if any(report.stopped for report in reports):
            raise Paused
    values = dict(zip(own_sums, devices.read_sums(list(own_sums.values())), strict=True))
    _, totals = cluster.exchange(_RankReport(False), values)
    means = {name: total / denominator for name, total in totals.items()}
    return means | {name: total / rows[name] for name, total in figures.items()}


def evaluate(
    model: Transformer,
    objective: Objective,
    examples: Examples,
    cluster: Cluster,
    micro_batch_size: int,
    precision: Precision,
    should_stop: Callable[[], object] = lambda: None,
) -> dict[str, float]:
    """The objective's figures on all of `examples`. Raises `Paused` if any rank was told to stop."""
    steps = Sampler(examples, seed=0).epoch_steps(
        max(MIN_PROMPTS_AT_ONCE if objective.reply_budget else 1, micro_batch_size * cluster.size)
    )
    means = mean_sums(model, objective, steps, cluster, micro_batch_size, precision, should_stop)
    return objective.held_out_figures(without_loads(means), examples)


def steps_over(examples: Examples) -> list[Step]:
    """All of the examples, in some dozens of steps. Where they are few, each is a step of its own."""
    pieces = np.concatenate([step.pieces for step in Sampler(examples, seed=0).epoch_steps(rows_per_step=1024)])
    pieces = pieces[np.argsort(pieces[:, EXAMPLE], kind="stable")]
    parts = []
    for some in np.array_split(pieces, min(MAX_PARTS, len(pieces))):
        rows = pack(some, some[:, LENGTH], examples.max_seq_len, 0)
        targets = int(examples.targets_of(some).sum())
        parts.append(Step(examples, [rows[row] for row in range(len(rows))], targets, Position(), Position()))
    return parts


class RightAnswers(Objective):
    """Its "loss" is the share of conversations in which greedy decoding would write the replies exactly.

    That needs no decoding: it is so if each of their tokens is the likeliest one after those before it.
    """

    name = "right answers"

    def denominator(self, step: Step) -> int:
        return len(step.pieces)

    def sums(self, model: Transformer, batch: MicroBatch) -> dict[str, Tensor]:
        def is_wrong(logits: Tensor, targets: Tensor) -> Tensor:
            return ((logits.argmax(-1) != targets) & (targets != IGNORE)).float()

        mistakes = batch.sum_by_segment(model.lm_head(states_at_targets(model, batch)[0], batch.targets, is_wrong))
        return {LOSS: ((mistakes == 0) * batch.segment_weights).sum()}
