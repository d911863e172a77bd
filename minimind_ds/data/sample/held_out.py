"""Which documents are held out of training when no --valid is given."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from minimind_ds.data.store.token_store import TokenStore

HELD_OUT_SHARE = 50  # one document in this many
MAX_HELD_OUT_DOCUMENTS = 1000
MAX_HELD_OUT_TOKENS = 131_072


def held_out_documents(store: TokenStore) -> NDArray[np.int64]:
    """Evenly spaced documents, the same for any seed. One that would break the cap on tokens stays in training."""
    count = min(MAX_HELD_OUT_DOCUMENTS, max(1, store.examples // HELD_OUT_SHARE), store.examples - 1)
    affordable = MAX_HELD_OUT_TOKENS * store.examples // len(store.tokens)
    count = min(count, max(1, affordable))
    chosen = []
    room = min(MAX_HELD_OUT_TOKENS, len(store.tokens) // 2)
    for document in (np.arange(count) * store.examples // max(1, count)).tolist():
        span = store.span_of(document)
        size = span.stop - span.start
        if size <= room:
            chosen.append(document)
            room -= size
    return np.array(chosen, np.int64)
