"""Count how often some examples occur in a store, without reading all of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from minimind_ds.config.kinds import KINDS
from minimind_ds.data.sample.held_out import evenly_spaced
from minimind_ds.data.store.token_store import TokenStore

EXAMPLES_AT_ONCE = 1 << 20
SAMPLED_EXAMPLES = 1000
MANY_COPIES, MIN_COPIES = 0.1, 20  # a share of the examples, and a number of them
# Where in an example its tokens are compared first. The late ones tell apart chats that share a system prompt.
SAMPLED_AT = (0.5, 0.95, 0.9, 0.8, 0.65, 0.25)


def tokens_of(store: TokenStore, example: int) -> NDArray[np.int64]:
    """All of them; both sides of a pair."""
    return store.tokens[store.span_of(example)].astype(np.int64)


def occurrences(store: TokenStore, wanted: Sequence[NDArray[np.int64]]) -> NDArray[np.int64]:
    """For each of `wanted`, how many of the store's examples have exactly those tokens.

    Examples drop out by their length, then by single tokens, and only the few that are left are compared whole.
    The store's checksums are not consulted, since that would read it all. Damage could only hide a copy.
    """
    tokens, bounds = store.tokens.unchecked, store.offsets.unchecked[:: KINDS[store.kind].documents_each]
    found: Counter[bytes] = Counter(dict.fromkeys((one.tobytes() for one in wanted), 0))
    wanted_lengths = np.array(list(map(len, wanted)), np.int64)
    sampled = [np.array([one[int(len(one) * share)] for one in wanted], np.int64) for share in SAMPLED_AT]
    for first in range(0, store.examples, EXAMPLES_AT_ONCE):
        own = np.clip(bounds[first : first + EXAMPLES_AT_ONCE + 1], 0, len(tokens))
        starts, lengths = own[:-1], np.diff(own)
        keys, wanted_keys = lengths, wanted_lengths
        for share, wanted_tokens in zip(SAMPLED_AT, sampled, strict=True):
            is_left = np.isin(keys, wanted_keys)
            starts, lengths, keys = starts[is_left], lengths[is_left], keys[is_left]
            keys = keys * 1_000_003 + tokens[starts + (lengths * share).astype(np.int64)]
            wanted_keys = wanted_keys * 1_000_003 + wanted_tokens
        is_left = np.isin(keys, wanted_keys)
        for start, length in zip(starts[is_left].tolist(), lengths[is_left].tolist(), strict=True):
            if (content := tokens[start : start + length].astype(np.int64).tobytes()) in found:
                found[content] += 1
    return np.array([found[one.tobytes()] for one in wanted], np.int64)


def copies_warning(store: TokenStore) -> str | None:
    """If many of the store's examples only repeat others, by an evenly spaced sample of them."""
    sample = evenly_spaced(min(store.examples, SAMPLED_EXAMPLES), store.examples).tolist()
    share = float(np.mean(1 - 1 / occurrences(store, [tokens_of(store, one) for one in sample]).clip(min=1)))
    if share < MANY_COPIES or share * store.examples < MIN_COPIES:
        return None
    return (
        f"about {share:.0%} of the {KINDS[store.kind].examples_name} are exact copies of others, which a model learns "
        "by heart. `minimind-ds clean` removes them, and near copies too."
    )
