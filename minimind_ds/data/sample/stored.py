"""A store's documents as examples, in the class for their kind."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from minimind_ds.config.batch import ceil_div
from minimind_ds.data.sample.examples import Conversations, Ids, Texts
from minimind_ds.data.sample.pairs import Pairs
from minimind_ds.data.store.token_store import TokenStore

MAX_LOST_UNASKED = 0.01  # of the replies. Rows that fitted the very longest would slow all of a run down


def stored_examples(
    store: TokenStore, max_seq_len: int, *, only: Ids | None = None, without: Ids | None = None
) -> Texts | Conversations:
    """All of them, `only` some, or all `without` some."""
    if store.kind == "text":
        return Texts(store, max_seq_len, only, without)
    return (Pairs if store.kind == "pairs" else Conversations)(store, max_seq_len, only, without)


def fitting_length(lost_share: Callable[[int], float], least: int, most: int) -> int:
    """A row length, doubled from `least` until it loses next to nothing or has reached `most`."""
    length = min(least, most)
    while length < most and lost_share(length) > MAX_LOST_UNASKED:
        length = min(most, 2 * length)
    return length


def lost_share_of(store: TokenStore, max_seq_len: int) -> float:
    """How much of its targets does not fit into rows of that length."""
    return stored_examples(store, max_seq_len).lost_share


MAX_MEASURED_DOCUMENTS = 1_000_000
MAX_SHOWN_TOKENS = 400
PERCENTILES = {"min": 0, "p10": 10, "median": 50, "p90": 90, "p99": 99, "max": 100}


def summarise(store: TokenStore, max_seq_len: int) -> dict[str, Any]:
    """The figures of `prepare --json`."""
    chosen = np.arange(0, len(store), ceil_div(len(store), MAX_MEASURED_DOCUMENTS))
    lengths = store.offsets[chosen + 1] - store.offsets[chosen]
    examples = stored_examples(store, max_seq_len)
    keys = ("documents", "tokens", "fingerprint", "tokenizer_fingerprint", "kind", "records", "counts")
    return {
        **{key: getattr(store.manifest, key) for key in keys},
        "lengths": {name: int(np.percentile(lengths, share)) for name, share in PERCENTILES.items()},
        "targets": examples.targets,
        "lost_targets": examples.lost_targets,
        "dropped_conversations": examples.dropped,
        "notes": examples.notes(),
        "remarks": store.remarks,
        "not_trained": store.not_trained,
    }


def with_mask(store: TokenStore, document: int) -> str:
    """The document's text, with the tokens that are trained on between ⟦ and ⟧."""
    start, end = store.offsets[document : document + 2]
    if store.kind == "pairs":  # both sides have the same prompt, which must not crowd out where they differ
        start = max(start, start + int(store.masks[start:end].argmax()) - MAX_SHOWN_TOKENS // 2)
    shown = slice(start, min(end, start + MAX_SHOWN_TOKENS))
    tokens = store.tokens[shown].tolist()
    mask = [False, *store.masks[shown][1:].tolist()]  # nothing comes before the first token to predict it
    text = "…" if start > store.offsets[document] else ""
    for is_target, run in itertools.groupby(zip(mask, tokens, strict=True), key=lambda pair: pair[0]):
        part = store.tokenizer.decode([token for _, token in run])
        text += f"⟦{part}⟧" if is_target else part
    return text + ("…" if shown.stop < end else "")


def shown_example(store: TokenStore, example: int) -> str:
    """As `with_mask`, with both sides of a pair."""
    if store.kind != "pairs":
        return with_mask(store, example)
    return f"chosen:\n{with_mask(store, 2 * example)}\nrejected:\n{with_mask(store, 2 * example + 1)}"
