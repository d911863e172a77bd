"""A store's documents as examples, in the class for their kind."""

from __future__ import annotations

from minimind_ds.config.kinds import Kind
from minimind_ds.data.sample.examples import Conversations, Ids, Texts
from minimind_ds.data.sample.pairs import Pairs
from minimind_ds.data.store.token_store import TokenStore

EXAMPLE_CLASSES: dict[Kind, type[Texts | Conversations]] = {"text": Texts, "chat": Conversations, "pairs": Pairs}


def stored_examples(
    store: TokenStore, max_seq_len: int, *, only: Ids | None = None, without: Ids | None = None
) -> Texts | Conversations:
    """All of them, `only` some, or all `without` some."""
    return EXAMPLE_CLASSES[store.kind](store, max_seq_len, only, without)
