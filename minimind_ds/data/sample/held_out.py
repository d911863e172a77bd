"""Which examples are held out of training when no --valid is given."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from minimind_ds.config.kinds import KINDS, Kind
from minimind_ds.data.sample.shuffle import permuted
from minimind_ds.data.store.token_store import TokenStore

MAX_HELD_OUT_TOKENS = 131_072
STAND_INS = 7  # the examples after one that has a copy, which are tried in its place
Ids = NDArray[np.int64]


def evenly_spaced(count: int, among: int) -> Ids:
    """The same for any seed."""
    return np.arange(count) * among // max(1, count)


def scattered(spaced: Ids, among: int) -> Ids:
    """Move each to a random place before the next, the same for any seed.

    Even steps through a file that alternates, say between two languages, would meet only one of them.
    """
    gaps = np.diff(spaced, append=among)
    return spaced + permuted(np.arange(len(spaced)), 1 << 32) % gaps


def held_out_count(kind: Kind, examples: int) -> int:
    """Of that many."""
    return min(KINDS[kind].max_held_out, examples // KINDS[kind].held_out_one_in)


def held_out_documents(store: TokenStore) -> Ids:
    """Evenly spaced ones."""
    count = min(max(1, held_out_count(store.kind, store.examples)), store.examples - 1)
    affordable = MAX_HELD_OUT_TOKENS * store.examples // len(store.tokens)
    return within_cap(store, evenly_spaced(min(count, max(1, affordable)), store.examples))


def within_cap(store: TokenStore, documents: Ids) -> Ids:
    """One that would break the cap on held-out tokens stays in training."""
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

    A model learns a copy by heart, so its held-out loss would look the better, the worse the data is.
    """
    copied = have_copies(chosen)
    next_chosen = np.append(chosen[1:], among)
    gaps = [range(first + 1, end)[:STAND_INS] for first, end in zip(chosen[copied], next_chosen[copied], strict=True)]
    tried = np.array([number for gap in gaps for number in gap], np.int64)
    usable = set(tried[~have_copies(tried)].tolist()) if len(tried) else set()
    stand_ins = [min(found) for gap in gaps if (found := usable.intersection(gap))]
    return np.sort(np.append(chosen[~copied], np.array(stand_ins, np.int64))), int(copied.sum())
