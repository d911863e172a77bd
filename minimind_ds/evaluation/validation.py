"""An objective's metrics on validation examples, for a run and for `eval`.

They are taken as a whole, and part by part, which tells a difference from noise.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from minimind_ds.config.batch import IGNORE, BatchSize
from minimind_ds.config.kinds import KINDS
from minimind_ds.config.precision import Precision
from minimind_ds.data.sample.collate import MicroBatch, collate
from minimind_ds.data.sample.examples import Examples, require_targets
from minimind_ds.data.sample.layout import lay_out
from minimind_ds.data.sample.packing import EXAMPLE, LENGTH, pack
from minimind_ds.data.sample.sampler import Position, Sampler, Step
from minimind_ds.data.sample.stored import fitting_length, lost_share_of, require_room, stored_examples
from minimind_ds.data.store.cache import Cache
from minimind_ds.errors import InputError, Paused
from minimind_ds.generation.loaded_model import LoadedModel, tokenizer_of
from minimind_ds.model.folder import kept_base, open_model
from minimind_ds.model.transformer import Transformer
from minimind_ds.objectives.balance import without_loads
from minimind_ds.objectives.built_in import objective_for, with_options
from minimind_ds.objectives.frozen import SeparateModel
from minimind_ds.objectives.log_probabilities import states_at_targets
from minimind_ds.objectives.objective import Objective, RunContext
from minimind_ds.runtime import device as devices
from minimind_ds.runtime.cluster import Cluster

MIN_PROMPTS_AT_ONCE = 16  # generating is slow in small batches
MAX_PARTS = 48
ACCURACY = "accuracy"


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
    metrics: dict[str, float] = defaultdict(float)
    rows: dict[str, int] = defaultdict(int)
    denominator = 0
    for planned in steps:
        step = objective.prepare(planned, lambda: model)
        denominator += objective.denominator(step)
        for name, figure in step.metrics.items():
            metrics[name] += figure * len(planned.rows)
            rows[name] += len(planned.rows)
        size = BatchSize(len(step.rows), micro_batch_size * step.narrowing, cluster.size)
        for layout in lay_out(step.rows, size, "packed", step.examples.max_seq_len)[cluster.rank]:
            with devices.autocast(cluster.device, precision):
                sums = objective.sums_with_balance(model, collate(layout, step.readable, step.style).to(cluster.device))
            for name, value in sums.items():
                own_sums[name] += value
        # The ranks leave together, since `prepare` may need them all.
        reports, _ = cluster.exchange(_RankReport(bool(should_stop())), {})
        if any(report.stopped for report in reports):
            raise Paused
    values = dict(zip(own_sums, devices.read_sums(list(own_sums.values())), strict=True))
    _, totals = cluster.exchange(_RankReport(False), values)
    means = {name: total / denominator for name, total in totals.items()}
    return means | {name: total / rows[name] for name, total in metrics.items()}


def evaluate(
    model: Transformer,
    objective: Objective,
    examples: Examples,
    cluster: Cluster,
    micro_batch_size: int,
    precision: Precision,
    should_stop: Callable[[], object] = lambda: None,
) -> dict[str, float]:
    """The objective's metrics on all of `examples`. Raises `Paused` if any rank was told to stop."""
    steps = Sampler(examples, seed=0).epoch_steps(
        max(MIN_PROMPTS_AT_ONCE if objective.reply_budget else 1, micro_batch_size * cluster.size)
    )
    means = mean_sums(model, objective, steps, cluster, micro_batch_size, precision, should_stop)
    return objective.validation_metrics(without_loads(means), examples)


def steps_over(examples: Examples) -> list[Step]:
    """Divides the examples into some dozens of steps. Where they are few, each is a step of its own."""
    pieces = np.concatenate([step.pieces for step in Sampler(examples, seed=0).epoch_steps(rows_per_step=1024)])
    pieces = pieces[np.argsort(pieces[:, EXAMPLE], kind="stable")]
    parts = []
    for some in np.array_split(pieces, min(MAX_PARTS, len(pieces))):
        rows = pack(some, some[:, LENGTH], examples.max_seq_len, 0)
        targets = int(examples.targets_of(some).sum())
        parts.append(Step(examples, [rows[row] for row in range(len(rows))], targets, Position(), Position()))
    return parts


class RightAnswers(Objective):
    """It measures the share of conversations in which greedy decoding would write the replies exactly.

    That needs no decoding: it is so if each of their tokens is the likeliest one after those before it.
    """

    name = "right answers"

    def denominator(self, step: Step) -> int:
        return len(step.pieces)

    def sums(self, model: Transformer, batch: MicroBatch) -> dict[str, Tensor]:
        def is_wrong(logits: Tensor, targets: Tensor) -> Tensor:
            return ((logits.argmax(-1) != targets) & (targets != IGNORE)).float()

        mistakes = batch.sum_by_segment(model.lm_head(states_at_targets(model, batch), batch.targets, is_wrong))
        return {ACCURACY: ((mistakes == 0) * batch.segment_weights).sum()}


MICRO_BATCH_POSITIONS = 2048


def examples_for(loaded: LoadedModel, data: Sequence[str], cache: Cache, max_seq_len: int | None) -> Examples:
    """Returns the data in the model's tokens, and by default in rows as long as those that it was trained on."""
    store = cache.for_purpose("test").store_for(data, loaded.tokenizer)
    for note in store.notes:
        cache.say(f"note: {note}")
    usual = loaded.saved.row_length or KINDS[store.kind].max_seq_len
    lost_share, most = partial(lost_share_of, store), loaded.saved.shape.max_positions
    length = max_seq_len or fitting_length(lost_share, usual, most)
    if not cache.settings.skip_bad:
        require_room(lost_share, length, most, "replies")
    examples = stored_examples(store, length)
    require_targets(examples, "--data")
    for message in filter(None, [*examples.warnings(), loaded.saved.length_warning(examples.longest_segment())]):
        cache.say(f"warning: {message}")
    return examples


def evaluate_saved(
    loaded: LoadedModel, data: Sequence[str], cache: Cache, max_seq_len: int | None, reference: str | None = None
) -> dict[str, float]:
    """Pairs are judged against `reference`."""
    examples = examples_for(loaded, data, cache, max_seq_len)
    objective = with_options(objective_for(examples.kind), loaded.saved.trained)
    if reference and not objective.has_reference:
        raise InputError("--reference is for preference pairs, and --data holds none")
    cluster = Cluster(device=loaded.model.device)
    frozen = _reference(loaded, reference, cache) if objective.has_reference else None
    objective.begin(RunContext(loaded.tokenizer, cluster, frozen))
    rows = max(1, MICRO_BATCH_POSITIONS // examples.max_seq_len)
    metrics = evaluate(loaded.model, objective, examples, cluster, rows, loaded.precision)
    return metrics | {"tokens": examples.targets, "examples": examples.count - examples.dropped}


def _reference(loaded: LoadedModel, reference: str | None, cache: Cache) -> SeparateModel | None:
    """By default the reference is what the model was trained from, if its run has kept that."""
    saved = loaded.saved
    name = reference or kept_base(saved.path)
    base = open_model(name) if name else saved.base
    frozen = None
    if base:
        if base.tokenizer_folder and tokenizer_of(base, None).vocabulary != loaded.tokenizer.vocabulary:
            raise InputError(f"--reference {name} has another tokenizer than {saved.path}")
        cache.say(f"rewards are relative to {base.path}")
        frozen = SeparateModel(Transformer(base.shape, base.weights()))
    else:
        cache.say("there is no --reference, so a reply's reward is its own log-probability, times beta")
    return frozen
