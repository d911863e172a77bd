"""A store's documents as examples, in the class for their kind."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from minimind_ds.config.batch import IGNORE, ceil_div
from minimind_ds.config.kinds import Kind
from minimind_ds.data.sample.examples import Conversations, Ids, Segment, Texts
from minimind_ds.data.sample.packing import Piece
from minimind_ds.data.store.token_store import TokenStore
from minimind_ds.errors import InputError


def share_of_row(wanted: Ids, max_seq_len: int) -> Ids:
    """[pairs, 2]: the positions that each side keeps. It has half of the row, and what the other side leaves."""
    half = np.array([max_seq_len - max_seq_len // 2, max_seq_len // 2])
    return np.minimum(wanted, np.maximum(half, max_seq_len - wanted[:, ::-1]))


class Pairs(Conversations):
    """Pair i is the store's documents 2i, the chosen side, and 2i + 1. A long pair loses the ends of its replies."""

    kind: Kind = "pairs"

    def __init__(self, store: TokenStore, max_seq_len: int, only: Ids | None = None, without: Ids | None = None):
        self.alike = 0  # pairs whose sides differ only after the cut
        self._sides = np.zeros((store.examples, 2), np.int32)  # the positions that each side keeps
        super().__init__(store, max_seq_len, only, without)

    def _measure(self, pairs: Ids) -> None:
        offsets = self.store.offsets[2 * pairs[0] : 2 * pairs[-1] + 3]
        target_places = offsets[0] + np.flatnonzero(self.store.masks[offsets[0] : offsets[-1]])
        starts = offsets[:-1].reshape(-1, 2)  # from here on, all is [pairs, 2]
        first_target = np.searchsorted(target_places, starts)
        end_of_targets = np.searchsorted(target_places, offsets[1:].reshape(-1, 2))
        wanted = np.append(target_places, 0)[end_of_targets - 1] - starts  # what follows the last target is not needed
        kept = share_of_row(np.maximum(0, wanted), self.max_seq_len)
        targets = np.searchsorted(target_places, starts + kept, side="right") - first_target
        usable = (targets > 0).all(axis=1, keepdims=True)
        alike = np.zeros_like(usable)
        for place in np.flatnonzero(((kept < wanted) & usable).any(axis=1)):
            chosen, rejected = (self.store.tokens[start : start + kept[place].min() + 1] for start in starts[place])
            alike[place] = np.array_equal(chosen, rejected)
        usable &= ~alike
        self._sides[pairs] = kept * usable
        self._lengths[pairs], self._targets[pairs] = (kept * usable).sum(1), (targets * usable).sum(1)

        included = self._includes(pairs)
        self.targets += int(self._targets[pairs][included].sum())
        self.lost_targets += int((end_of_targets - first_target - targets * usable)[included].sum())
        self.dropped += int(np.count_nonzero(~usable[included]))
        self.alike += int(np.count_nonzero(alike[included]))
        self.too_long += int(np.count_nonzero(((kept < wanted) | ~usable).any(axis=1)[included]))

    def longest_segment(self) -> int:
        return int(self._sides.max())

    def read(self, piece: Piece) -> list[Segment]:
        segments = []
        for side, weight in enumerate((1.0, -1.0)):
            span = self._span(Piece(2 * piece.example + side, 0, int(self._sides[piece.example, side])))
            tokens, is_target = self.store.tokens[span].astype(np.int64), self.store.masks[span]
            segments.append(Segment(tokens[:-1], np.where(is_target[1:], tokens[1:], IGNORE), weight))
        return segments

    def warnings(self) -> list[str]:
        if not self.lost_targets:
            return list(self.store.warnings)
        cut = self.too_long - self.dropped
        note = f"both sides of a pair share a row, so --max-seq-len {self.max_seq_len} cuts {cut:,} pairs short"
        if self.dropped > self.alike:
            note += f" and drops {self.dropped - self.alike:,} that would be left without a reply"
        if self.alike:
            note += f" and drops {self.alike:,} whose sides differ only after the cut"
        return [*self.store.warnings, f"{note}: {self.lost_share:.1%} of the replies' tokens"]


MAX_LOST_UNASKED = 0.01  # of the replies. Rows that fitted the very longest would slow all of a run down
MAX_LOST = 0.05  # beyond this, rows that are too short are refused


def stored_examples(
    store: TokenStore, max_seq_len: int, *, only: Ids | None = None, without: Ids | None = None
) -> Texts | Conversations:
    """Returns all the store's examples, `only` some, or all `without` some."""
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
    """How much does not fit into rows of that length. One huge record counts as no more than one record."""
    examples = stored_examples(store, max_seq_len)
    return min(examples.lost_share, examples.too_long / max(1, examples.count))


def require_room(lost_share: Callable[[int], float], length: int, most: int, what: str) -> None:
    """Refuse a row length that loses much. `most` is what the models can take."""
    if (lost := lost_share(length)) <= MAX_LOST:
        return
    remedy = "No longer ones suit the model or its teacher, so shorten the long records"
    if lost_share(enough := fitting_length(lost_share, length, most)) <= MAX_LOST:
        remedy = f"Give --max-seq-len {enough}"
    raise InputError(
        f"rows of {length:,} tokens would lose {lost:.0%} of the {what}. {remedy}. To go on without what does not "
        "fit, pass --skip-bad."
    )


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
        "notes": examples.warnings(),
        "remarks": store.notes,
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
    """Returns what `with_mask` does, and for a pair both sides."""
    if store.kind != "pairs":
        return with_mask(store, example)
    return f"chosen:\n{with_mask(store, 2 * example)}\nrejected:\n{with_mask(store, 2 * example + 1)}"
