"""The objective's figures on held-out examples, and a sample of what the model writes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from minimind_ds.config.batch import BatchSize
from minimind_ds.config.kinds import KINDS
from minimind_ds.config.precision import Precision
from minimind_ds.config.sampling import Sampling
from minimind_ds.data.sample.collate import collate
from minimind_ds.data.sample.examples import Examples
from minimind_ds.data.sample.layout import lay_out
from minimind_ds.data.sample.packing import each_piece
from minimind_ds.data.sample.sampler import Position, Sampler, Step
from minimind_ds.data.tokenize.tokenizer import Tokenizer
from minimind_ds.errors import Paused
from minimind_ds.inference.decoding import Decoder
from minimind_ds.job.data import Data
from minimind_ds.job.outcome import Outcome
from minimind_ds.job.schedule import Schedule
from minimind_ds.job.state import RunState
from minimind_ds.model.transformer import Transformer
from minimind_ds.objectives.balance import without_loads
from minimind_ds.objectives.objective import LOSS, Objective, Policy
from minimind_ds.runtime import device as devices
from minimind_ds.runtime.cluster import Cluster
from minimind_ds.runtime.signals import StopRequest
from minimind_ds.train.memory import MemoryGuard

MIN_STEPS_BETWEEN = 200
MIN_PROMPTS_AT_ONCE = 16  # generating is slow in small batches
SAMPLE = Sampling(max_new_tokens=48, temperature=0.7)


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


def sample_text(model: Transformer, examples: Examples, tokenizer: Tokenizer) -> str:
    """Continue the start of a held-out text, or answer the first question of a held-out conversation."""
    first_piece = next(each_piece(Sampler(examples, seed=0).step(Position(), rows_per_step=1).pieces))
    prompt = examples.sample_prompt(first_piece, tokenizer)
    written = Decoder(model, SAMPLE, prompt.stop_ids, tokenizer.size).continuation(prompt.tokens, seed=0)
    return tokenizer.decode([*prompt.shown, *written]).rstrip("\ufffd")  # it may have stopped inside a character


@dataclass(frozen=True)
class Evaluation:
    """The result of one evaluation in a run."""

    figures: dict[str, float]
    sample: str | None  # on rank 0
    reached_target: bool
    basis: str  # how many examples the figures rest on, in words
    outcome: Outcome | None  # these figures beside the start's


@dataclass(frozen=True)
class Evaluator:
    """Evaluates a run from time to time, on a copy of its model."""

    data: Data
    objective: Objective
    tokenizer: Tokenizer
    model_copy: Policy
    precision: Precision
    schedule: Schedule
    every: int | None  # steps; None is a tenth of the run
    target_perplexity: float | None
    memory: MemoryGuard
    cluster: Cluster
    stop: StopRequest
    warn: Callable[[str], None]

    def is_due(self, state: RunState) -> bool:
        """Whether `state` should be evaluated, and has not been."""
        if not self.data.valid_fingerprint:
            return False
        if state.step == 0:  # random weights are no model to compare with
            return state.identity.initial_weights is not None and not state.start_figures
        if state.step == state.evaluated_step:
            return False
        every = self.every or max(MIN_STEPS_BETWEEN, self.schedule.total_steps // 10)
        return state.step % every == 0 or self.schedule.is_over(state)

    def outcome(self, state: RunState, figures: dict[str, float] | None = None) -> Outcome | None:
        """`figures`, or else the latest evaluation's, beside the start's. None unless there are both."""
        figures = figures or state.latest_figures
        if not state.start_figures or not figures:
            return None
        return Outcome(state.guard.watch, state.start_figures, figures, self._count(), self._basis())

    def _count(self) -> int:
        return sum(one.count for one in self.data.held_out_sets)

    def _basis(self) -> str:
        kinds = {one.kind for one in self.data.held_out_sets}
        return f"{self._count():,} {KINDS[kinds.pop()].examples_name if len(kinds) == 1 else 'examples'}"

    def run(self, state: RunState) -> Evaluation:
        """Raises `Paused` if a stop request cuts it short."""
        model = self.model_copy()
        figures = self._figures(model)
        sample = None
        if self.cluster.is_leader and math.isfinite(figures[LOSS]):
            try:
                sample = self.objective.latest_sample() or sample_text(model, self._sets()[0], self.tokenizer)
            except Exception as error:  # a sample is only for show
                self.warn(f"no sample at step {state.step} ({type(error).__name__}: {error})")
        del model
        devices.release_memory(self.cluster.device)
        target, perplexity = self.target_perplexity, figures.get("perplexity", math.inf)
        reached_target = target is not None and perplexity <= target
        return Evaluation(figures, sample, reached_target, self._basis(), self.outcome(state, figures))

    def _sets(self) -> list[Examples]:
        """All that is evaluated on."""
        return list(filter(None, [self.data.valid, *(source.held_out for source in self.data.mixed_sources)]))

    def _figures(self, model: Transformer) -> dict[str, float]:
        """Those of --valid, or else of the sources by their shares; and each source's own loss."""
        rows = self.memory.size.micro_batch_size
        each_set = [
            evaluate(model, self.objective, examples, self.cluster, rows, self.precision, lambda: self.stop.reason)
            for examples in self._sets()
        ]
        sources = [source for source in self.data.mixed_sources if source.held_out]
        figures = each_set.pop(0) if self.data.valid else _weighted(each_set, [source.share for source in sources])
        return figures | {f"{LOSS}/{source.name}": own[LOSS] for source, own in zip(sources, each_set, strict=True)}


def _weighted(each_set: list[dict[str, float]], shares: list[float]) -> dict[str, float]:
    def mean(values: Iterable[float]) -> float:
        return sum(value * share for value, share in zip(values, shares, strict=True)) / sum(shares)

    figures = {name: mean(own[name] for own in each_set) for name in each_set[0]}
    if "perplexity" in figures:
        figures["perplexity"] = math.exp(mean(math.log(own["perplexity"]) for own in each_set))
    return figures
