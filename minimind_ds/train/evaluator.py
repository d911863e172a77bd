"""When a run is evaluated, and what it learns from that."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from minimind_ds.config.kinds import KINDS
from minimind_ds.config.replies import Sampling
from minimind_ds.config.units import counted
from minimind_ds.data.sample.examples import Examples
from minimind_ds.data.sample.packing import each_piece
from minimind_ds.data.sample.sampler import Position, Sampler
from minimind_ds.data.tokenize.tokenizer import Tokenizer
from minimind_ds.evaluation.validation import evaluate, mean_sums, steps_over
from minimind_ds.generation.decoding import Decoder
from minimind_ds.model.transformer import Transformer
from minimind_ds.objectives.balance import without_loads
from minimind_ds.objectives.objective import LOSS, Objective, Policy, Watch
from minimind_ds.runs.data import Data
from minimind_ds.runs.run_config import RunConfig
from minimind_ds.runs.schedule import Schedule
from minimind_ds.runs.state import RunState
from minimind_ds.runtime import device as devices
from minimind_ds.runtime.cluster import Cluster
from minimind_ds.runtime.signals import StopRequest
from minimind_ds.train.memory import MemoryGuard

USUAL_STEPS_BETWEEN = 200
MIN_STEPS_BETWEEN = 5
# At least this many times the validation set's tokens are trained on between two evaluations, unless that takes
# longer than usual. A token of it costs a third of one in training, or under GRPO nearly as much.
TRAINED_BETWEEN = 3
SAMPLE = Sampling(max_new_tokens=48, temperature=0.7)


def sample_text(model: Transformer, examples: Examples, tokenizer: Tokenizer) -> str:
    """Continue the start of a validation text, or answer the first question of a validation conversation."""
    first_piece = next(each_piece(Sampler(examples, seed=0).step(Position(), rows_per_step=1).pieces))
    prompt = examples.sample_prompt(first_piece, tokenizer)
    written = Decoder(model, SAMPLE, prompt.stop_ids, tokenizer.size).continuation(prompt.tokens, seed=0)
    return tokenizer.decode([*prompt.shown, *written]).rstrip("\ufffd")  # it may have stopped inside a character


@dataclass(frozen=True)
class Outcome:
    """A model's validation metrics beside those before step 1. Only a run that starts from a model has one."""

    watch: Watch
    start: dict[str, float]
    end: dict[str, float]
    examples: int  # how many are held out
    basis: str  # the same in words

    @property
    def is_worse(self) -> bool:
        """It must be clearly worse, and not by the noise of sampling."""
        watch = self.watch
        return watch.signed_metric(self.end) > watch.signed_metric(self.start) + watch.noise(self.spread, self.examples)

    @property
    def spread(self) -> float:
        """The deviation is pooled over both measurements."""
        return float(np.hypot(self.watch.spread(self.start), self.watch.spread(self.end)) / 2**0.5)

    def describe(self) -> str:
        """Returns both metrics, as a clause."""
        start, end = (metrics.get(self.watch.figure, float("nan")) for metrics in (self.start, self.end))
        return f"the validation {self.watch.words} went from {start:.4f} to {end:.4f}, on {self.basis}"


@dataclass(frozen=True)
class Evaluation:
    """The result of one evaluation in a run."""

    metrics: dict[str, float]
    sample: str | None  # on rank 0, with --log-samples
    reached_target: bool
    basis: str  # how many examples the metrics rest on, in words
    outcome: Outcome | None  # these metrics beside the start's


@dataclass(frozen=True)
class Evaluator:
    """Evaluates a run from time to time, on a copy of its model."""

    data: Data
    objective: Objective
    tokenizer: Tokenizer
    model_copy: Policy
    config: RunConfig
    schedule: Schedule
    memory: MemoryGuard
    cluster: Cluster
    stop: StopRequest
    warn: Callable[[str], None]

    def is_due(self, state: RunState) -> bool:
        """Whether `state` should be evaluated, and has not been."""
        if not self.data.valid_fingerprint:
            return False
        if state.step == 0:  # random weights are no model to compare with
            return state.config.initial_weights is not None and not state.start_figures
        if state.step == state.evaluated_step:
            return False
        if self.schedule.is_over(state):
            return True
        if every := self.config.settings.eval_every:
            return state.step % every == 0
        return state.step - state.evaluated_step >= self._steps_between(state.step)

    def _steps_between(self, step: int) -> float:
        """A model can be at its best after a few passes, and far worse soon after. So the first are watched closely."""
        schedule, tenth = self.schedule, self.schedule.total_steps // 10
        usual = max(USUAL_STEPS_BETWEEN, tenth)
        distinct = self.config.distinct_share  # copies repeat the data as epochs do
        passes = schedule.total_targets / (schedule.tokens_per_epoch * distinct)
        if self.config.initial_weights is None and round(passes) <= 1:
            return usual  # one pass from random weights only gets better
        wanted = min(tenth, max(schedule.steps_per_epoch * distinct, step // 4))
        epochs_of_validation = sum(one.targets for one in self._sets()) / schedule.tokens_per_epoch
        affordable = TRAINED_BETWEEN * epochs_of_validation * schedule.steps_per_epoch
        return max(MIN_STEPS_BETWEEN, wanted, min(usual, affordable))

    def outcome(self, state: RunState, metrics: dict[str, float] | None = None) -> Outcome | None:
        """`metrics`, or else the latest evaluation's, beside the start's. None unless there are both."""
        metrics = metrics or state.latest_figures
        if not state.start_figures or not metrics:
            return None
        return Outcome(state.guard.watch, state.start_figures, metrics, self.count, self.basis)

    @property
    def count(self) -> int:
        """Counts the validation examples."""
        return sum(one.count for one in self.data.held_out_sets)

    @property
    def basis(self) -> str:
        """Returns that count in words, such as "200 pairs"."""
        kinds = {one.kind for one in self.data.held_out_sets}
        return counted(self.count, KINDS[kinds.pop()].examples_name if len(kinds) == 1 else "examples")

    def run(self, state: RunState) -> Evaluation:
        """Raises `Paused` if a stop request cuts it short."""
        model = self.model_copy()
        metrics = self.metrics(model)
        sample = None
        if self.config.settings.log_samples and self.cluster.is_leader and math.isfinite(metrics[LOSS]):
            try:
                sample = self.objective.latest_sample() or sample_text(model, self._sets()[0], self.tokenizer)
            except Exception as error:  # a sample is only for show
                self.warn(f"no sample at step {state.step} ({type(error).__name__}: {error})")
        del model
        devices.release_memory(self.cluster.device)
        target, perplexity = self.config.settings.target_perplexity, metrics.get("perplexity", math.inf)
        reached_target = target is not None and perplexity <= target
        return Evaluation(metrics, sample, reached_target, self.basis, self.outcome(state, metrics))

    def _sets(self) -> list[Examples]:
        """All that is evaluated on."""
        return list(filter(None, [self.data.valid, *(source.held_out for source in self.data.mixed_sources)]))

    def by_parts(self, model: Transformer, objective: Objective) -> list[dict[str, float]]:
        """The metrics of that objective on each part of the validation set. Every model gets the same parts."""
        rows, precision, metrics = self.memory.size.micro_batch_size, self.config.precision, []
        for examples in self.data.held_out_sets:
            for part in steps_over(examples):
                means = mean_sums(model, objective, [part], self.cluster, rows, precision, lambda: self.stop.reason)
                metrics.append(objective.validation_metrics(without_loads(means), examples))
        return metrics

    def metrics(self, model: Transformer) -> dict[str, float]:
        """Returns those of --valid, or else of the sources by their shares; and each source's own loss."""
        rows, precision = self.memory.size.micro_batch_size, self.config.precision
        each_set = [
            evaluate(model, self.objective, examples, self.cluster, rows, precision, lambda: self.stop.reason)
            for examples in self._sets()
        ]
        sources = [source for source in self.data.mixed_sources if source.held_out]
        metrics = each_set.pop(0) if self.data.valid else _weighted(each_set, [source.share for source in sources])
        return metrics | {f"{LOSS}/{source.name}": own[LOSS] for source, own in zip(sources, each_set, strict=True)}


def _weighted(each_set: list[dict[str, float]], shares: list[float]) -> dict[str, float]:
    def mean(values: Iterable[float]) -> float:
        return sum(value * share for value, share in zip(values, shares, strict=True)) / sum(shares)

    metrics = {name: mean(own[name] for own in each_set) for name in each_set[0]}
    if "perplexity" in metrics:
        metrics["perplexity"] = math.exp(mean(math.log(own["perplexity"]) for own in each_set))
    return metrics
