"""A store as a run sees it: all of it or one side of a held-out split, with conversations cut to a row."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from minimind_ds.data.store import TokenStore
from minimind_ds.errors import InputError

IGNORE = -100
HELD_OUT_SHARE = 50  # one document in this many
MAX_HELD_OUT_DOCUMENTS = 1000
MAX_HELD_OUT_TOKENS = 131_072
Indices = NDArray[np.int64]


def held_out_documents(store: TokenStore) -> Indices:
    """Evenly spaced documents, the same for any seed. One that would break the cap on tokens stays in training."""
    count = min(MAX_HELD_OUT_DOCUMENTS, max(1, len(store) // HELD_OUT_SHARE), len(store) - 1)
    affordable = MAX_HELD_OUT_TOKENS * len(store) // len(store.tokens)
    count = min(count, max(1, affordable))
    chosen, room = [], min(MAX_HELD_OUT_TOKENS, len(store.tokens) // 2)
    for document in (np.arange(count) * len(store) // max(1, count)).tolist():
        if (size := int(store.offsets[document + 1] - store.offsets[document])) <= room:
            chosen.append(document)
            room -= size
    return np.array(chosen, np.int64)


def kept_tokens(mask: NDArray[np.bool_], max_seq_len: int) -> int:
    """Up to the last whole reply that fits a row, else as much of the first reply as fits, else nothing."""
    fitting = mask[: max_seq_len + 1]
    following = np.append(mask[1 : max_seq_len + 2], False)[: len(fitting)]
    reply_ends = np.flatnonzero(fitting & ~following)
    if len(reply_ends):
        return int(reply_ends[-1]) + 1
    return len(fitting) if fitting.any() else 0


class Documents:
    """Lengths count positions: a document of n tokens has n - 1 inputs, each with the next token as its target."""

    def __init__(
        self, store: TokenStore, max_seq_len: int, *, only: Indices | None = None, without: Indices | None = None
    ) -> None:
        self.store, self.max_seq_len, self._only = store, max_seq_len, only
        left_out = np.zeros(0, np.int64) if without is None else without
        self._skips = left_out - np.arange(len(left_out))
        self.count = len(store) - len(left_out) if only is None else len(only)
        self.dropped = self.lost_targets = 0
        self._chat_lengths: NDArray[np.int32] | None = None
        if store.masks is not None:
            self.targets = self._cut_conversations(store.masks)
        elif only is None:
            self.targets = len(store.tokens) - len(store) - int(self.lengths(left_out).sum())
        else:
            self.targets = int(self.lengths(only).sum())

    def stored(self, places: Indices) -> Indices:
        """The store's numbers for the documents at `places` here."""
        if self._only is not None:
            return self._only[places]
        return places + np.searchsorted(self._skips, places, side="right")

    def lengths(self, documents: Indices) -> Indices:
        if self._chat_lengths is not None:
            return self._chat_lengths[documents].astype(np.int64)
        return np.asarray(self.store.offsets[documents + 1] - self.store.offsets[documents] - 1)

    def read(self, document: int, start: int, length: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """A piece's inputs and targets."""
        first = int(self.store.offsets[document]) + start
        tokens = self.store.tokens[first : first + length + 1].astype(np.int64)
        if self.store.masks is None:
            return tokens[:-1], tokens[1:]
        return tokens[:-1], np.where(self.store.masks[first + 1 : first + length + 1], tokens[1:], IGNORE)

    def count_targets(self, pieces: Indices) -> int:
        if self.store.masks is None:
            return int(pieces[:, 2].sum())
        firsts = (self.store.offsets[pieces[:, 0]] + pieces[:, 1] + 1).tolist()
        spans = zip(firsts, pieces[:, 2].tolist(), strict=True)
        return sum(int(np.count_nonzero(self.store.masks[first : first + length])) for first, length in spans)

    def _cut_conversations(self, masks: NDArray[np.bool_]) -> int:
        lengths, targets = np.zeros(len(self.store), np.int32), 0
        for document in self.stored(np.arange(self.count)):
            mask = masks[self.store.offsets[document] : self.store.offsets[document + 1]]
            kept = kept_tokens(mask, self.max_seq_len)
            lengths[document] = max(0, kept - 1)
            targets += int(np.count_nonzero(mask[1:kept]))
            self.lost_targets += int(np.count_nonzero(mask[kept:]))
            self.dropped += not kept
        self._chat_lengths = lengths
        return targets

    def require_targets(self, what: str) -> None:
        if not self.targets:
            raise InputError(
                f"no reply in {what} starts within {self.max_seq_len} tokens, so no target is left. "
                "Raise --max-seq-len."
            )

    def truncation_note(self) -> str | None:
        if not self.lost_targets:
            return None
        share = self.lost_targets / (self.lost_targets + self.targets)
        dropped = f", and all of {self.dropped:,} conversations" if self.dropped else ""
        return f"--max-seq-len {self.max_seq_len} cuts off {share:.1%} of the assistant's tokens{dropped}"
