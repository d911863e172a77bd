"""A store's documents as examples, in the class for their kind."""

from __future__ import annotations

from minimind_ds.data.sample.examples import Conversations, Ids, Texts
from minimind_ds.data.sample.pairs import Pairs
from minimind_ds.data.sample.sampler import LATEST_ORDER
from minimind_ds.data.store.token_store import TokenStore


def stored_examples(
    store: TokenStore,
    max_seq_len: int,
    *,
    only: Ids | None = None,
    without: Ids | None = None,
    order: int = LATEST_ORDER,
) -> Texts | Conversations:
    """All of them, `only` some, or all `without` some."""
    if store.kind == "pairs":
        return Pairs(store, max_seq_len, only, without, drops_alike=order >= LATEST_ORDER)
    return (Texts if store.kind == "text" else Conversations)(store, max_seq_len, only, without)
