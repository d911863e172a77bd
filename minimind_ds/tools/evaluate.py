"""A saved model's loss on some data, by the code that evaluates a run."""

from __future__ import annotations

from collections.abc import Sequence

from minimind_ds.config.kinds import KINDS
from minimind_ds.data.sample.examples import require_targets, stored_examples
from minimind_ds.data.store.cache import Cache
from minimind_ds.inference.loaded_model import LoadedModel
from minimind_ds.objectives.next_token import NextToken
from minimind_ds.runtime.cluster import Cluster
from minimind_ds.train.evaluation import evaluate

MICRO_BATCH_POSITIONS = 2048


def evaluate_saved(loaded: LoadedModel, data: Sequence[str], cache: Cache, max_seq_len: int | None) -> dict[str, float]:
    """In fp32, so that the figures are the model's and not the device's."""
    store = cache.store_for(data, loaded.tokenizer)
    length = max_seq_len or loaded.saved.trained.get("max_seq_len", KINDS[store.kind].max_seq_len)
    examples = stored_examples(store, length)
    require_targets(examples, "--data")
    for message in examples.notes():
        cache.say(f"warning: {message}")
    rows = max(1, MICRO_BATCH_POSITIONS // length)
    one_rank = Cluster(device=loaded.model.device)
    figures = evaluate(loaded.model, NextToken(loaded.tokenizer), examples, one_rank, rows, "fp32")
    assert figures is not None  # nothing can ask it to stop
    return figures | {"tokens": examples.targets}
