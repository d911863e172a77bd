"""What a store holds, for people to look at."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from minimind_ds.data.documents import Documents
from minimind_ds.data.store import TokenStore

MAX_MEASURED_DOCUMENTS = 1_000_000
MAX_SHOWN_TOKENS = 400
PERCENTILES = {"min": 0, "p10": 10, "median": 50, "p90": 90, "p99": 99, "max": 100}


def summarise(store: TokenStore, max_seq_len: int) -> dict[str, Any]:
    chosen = np.arange(0, len(store), -(-len(store) // MAX_MEASURED_DOCUMENTS))
    lengths = store.offsets[chosen + 1] - store.offsets[chosen]
    documents = Documents(store, max_seq_len)
    keys = ("documents", "tokens", "fingerprint", "tokenizer_fingerprint", "kind", "records", "counts")
    return {
        **{key: store.manifest[key] for key in keys},
        "lengths": {name: int(np.percentile(lengths, share)) for name, share in PERCENTILES.items()},
        "targets": documents.targets,
        "lost_targets": documents.lost_targets,
        "dropped_conversations": documents.dropped,
        "notes": [*store.manifest["notes"], *filter(None, [documents.truncation_note()])],
    }


def with_mask(store: TokenStore, document: int) -> str:
    """The document's text, with the tokens that are trained on between ⟦ and ⟧."""
    start, end = store.offsets[document : document + 2]
    shown = slice(start, min(end, start + MAX_SHOWN_TOKENS))
    tokens = store.tokens[shown].tolist()
    mask = [index > 0 for index in range(len(tokens))] if store.masks is None else store.masks[shown].tolist()
    text = ""
    for is_target, run in itertools.groupby(zip(mask, tokens, strict=True), key=lambda pair: pair[0]):
        part = store.tokenizer.decode([token for _, token in run])
        text += f"⟦{part}⟧" if is_target else part
    return text + ("…" if shown.stop < end else "")
