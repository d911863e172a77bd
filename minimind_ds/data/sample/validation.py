"""Which examples are held out for validation, and the search for copies, which would flatter its figures."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from minimind_ds.config.kinds import KINDS, Kind
from minimind_ds.data.sample.packing import permuted
from minimind_ds.data.store.token_store import TokenStore

MAX_HELD_OUT_TOKENS = 131_072
STAND_INS = 7  # the examples after one that has a copy, which are tried in its place
Ids = NDArray[np.int64]


def evenly_spaced(count: int, among: int) -> Ids:
    """The places are the same for any seed."""
    return np.arange(count) * among // max(1, count)


def scattered(spaced: Ids, among: int) -> Ids:
    """Move each to a random place before the next, the same for any seed.

    Even steps through a file that alternates, say between two languages, would meet only one of them.
    """
    gaps = np.diff(spaced, append=among)
    return spaced + permuted(np.arange(len(spaced)), 1 << 32) % gaps


def held_out_count(kind: Kind, examples: int) -> int:
    """Returns how many of that many examples are held out."""
    return min(KINDS[kind].max_held_out, examples // KINDS[kind].held_out_one_in)


def held_out_documents(store: TokenStore) -> Ids:
    """Evenly spaced ones."""
    count = min(max(1, held_out_count(store.kind, store.examples)), store.examples - 1)
    affordable = MAX_HELD_OUT_TOKENS * store.examples // len(store.tokens)
    return within_cap(store, evenly_spaced(min(count, max(1, affordable)), store.examples))


def within_cap(store: TokenStore, documents: Ids) -> Ids:
    """One that would break the cap on validation tokens stays in training."""
    chosen = []
    room = min(MAX_HELD_OUT_TOKENS, len(store.tokens) // 2)
    for document in documents.tolist():
        span = store.span_of(document)
        size = span.stop - span.start
        if size <= room:
            chosen.append(document)
            room -= size
    return np.array(chosen, np.int64)


def without_copies(chosen: Ids, among: int, have_copies: Callable[[Ids], NDArray[np.bool_]]) -> tuple[Ids, int]:
    """`chosen`, with a neighbour in place of each that has a copy; and how many of them had one.

    A model learns a copy by heart, so its validation loss would look the better, the worse the data is.
    """
    copied = have_copies(chosen)
    next_chosen = np.append(chosen[1:], among)
    gaps = [range(first + 1, end)[:STAND_INS] for first, end in zip(chosen[copied], next_chosen[copied], strict=True)]
    tried = np.array([number for gap in gaps for number in gap], np.int64)
    usable = set(tried[~have_copies(tried)].tolist()) if len(tried) else set()
    stand_ins = [min(found) for gap in gaps if (found := usable.intersection(gap))]
    return np.sort(np.append(chosen[~copied], np.array(stand_ins, np.int64))), int(copied.sum())


EXAMPLES_AT_ONCE = 1 << 20
SAMPLED_EXAMPLES = 1000
MANY_COPIES, MIN_COPIES = 0.1, 20  # a share of the examples, and a number of them
# Where in an example its tokens are compared first. The late ones tell apart chats that share a system prompt.
SAMPLED_AT = (0.5, 0.95, 0.9, 0.8, 0.65, 0.25)


def tokens_of(store: TokenStore, example: int) -> NDArray[np.int64]:
    """For a pair, this returns the tokens of both sides."""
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


def copies_share(store: TokenStore) -> float:
    """How many of the store's examples only repeat others, by an evenly spaced sample of them."""
    sample = evenly_spaced(min(store.examples, SAMPLED_EXAMPLES), store.examples).tolist()
    return float(np.mean(1 - 1 / occurrences(store, [tokens_of(store, one) for one in sample]).clip(min=1)))


def copies_warning(store: TokenStore, share: float) -> str | None:
    """If that share of copies is large."""
    if share < MANY_COPIES or share * store.examples < MIN_COPIES:
        return None
    return (
        f"about {share:.0%} of the {KINDS[store.kind].examples_name} are exact copies of others, which a model learns "
        "by heart. `minimind-ds clean` removes them, and near copies too."
    )
