"""What the sampler draws from: the `Examples` interface, and a store's texts or conversations behind it."""

from __future__ import annotations

from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from minimind_ds.config.batch import IGNORE, ceil_div
from minimind_ds.config.kinds import Kind
from minimind_ds.data.sample.packing import EXAMPLE, LENGTH, Piece, Pieces, cut, numbers_within
from minimind_ds.data.store.token_store import TokenStore
from minimind_ds.data.tokenize.chat import ChatFormat
from minimind_ds.data.tokenize.tokenizer import Tokenizer
from minimind_ds.errors import InputError


class Cuts(NamedTuple):
    """Each field has the shape [conversations]."""

    kept_tokens: NDArray[np.int64]
    kept_targets: NDArray[np.int64]
    lost_targets: NDArray[np.int64]


def cut_conversations(mask: NDArray[np.bool_], offsets: NDArray[np.int64], max_seq_len: int) -> Cuts:
    """Keep each up to its last whole reply that fits a row; else as much of its first reply as fits; else nothing.

    Conversation i is `mask[offsets[i] : offsets[i + 1]]`, which is true on replies and false on its first token.
    """
    # A reply is a run of true. One more, empty and past the end, spares the searches a special case.
    edges = np.flatnonzero(mask[1:] != mask[:-1]) + 1
    reply_starts = np.append(edges[0::2], len(mask) + 1)
    reply_ends = np.append(edges[1::2], [len(mask), len(mask) + 1] if mask[-1] else [len(mask) + 1])
    targets_before = np.append(0, np.cumsum(reply_ends - reply_starts))  # [replies + 1]

    starts, ends = offsets[:-1], offsets[1:]
    limits = np.minimum(ends, starts + max_seq_len + 1)
    first_reply = np.searchsorted(reply_ends, starts, side="right")
    end_of_fitting = np.searchsorted(reply_ends, limits, side="right")
    end_of_all = np.searchsorted(reply_ends, ends, side="right")

    has_whole_reply = end_of_fitting > first_reply
    part_of_first = np.maximum(0, limits - reply_starts[first_reply])
    kept_end = np.where(has_whole_reply, reply_ends[end_of_fitting - 1], np.where(part_of_first > 0, limits, starts))
    whole_targets = targets_before[end_of_fitting] - targets_before[first_reply]
    kept_targets = np.where(has_whole_reply, whole_targets, part_of_first)
    return Cuts(
        kept_end - starts, kept_targets, targets_before[end_of_all] - targets_before[first_reply] - kept_targets
    )


SAMPLE_PROMPT_TOKENS = 8
SHOWN_PROMPT_TOKENS = 64
CUT_AT_ONCE = 1 << 14  # conversations
Ids = NDArray[np.int64]


class Segment(NamedTuple):
    """Tokens that attend to each other, and to nothing else unless they share a prompt."""

    inputs: Ids  # [length]
    targets: Ids  # [length]: the token after each input, or IGNORE
    weight: float = 1.0  # for the objective: a pair's sides have 1 and -1, and a sampled reply its advantage
    # It goes on from this many positions of the last segment before it that has 0 here, and attends to those too.
    shared: int = 0
    key: int = 0  # decides its dropout
    replay_weight: float = 0.0  # how strongly the model is held to what it first predicted here


class Style(NamedTuple):
    """What a step's micro-batches need beyond the usual. Each style is compiled and checked before step 1."""

    span: int = 0  # no segment crosses a multiple of this many columns, so attention need not look further
    dropout: float = 0.0
    shares_prompts: bool = False


USUAL = Style()


class SamplePrompt(NamedTuple):
    """What a model is given to show what it writes."""

    tokens: list[int]
    shown: list[int]  # the part of it that is worth printing
    stop_ids: list[int]


class Plannable(Protocol):
    """What steps can be planned from."""

    max_seq_len: int

    def targets_of(self, pieces: Pieces) -> Ids:
        """How many positions of each piece have a target."""


@runtime_checkable
class Readable(Plannable, Protocol):
    """What has tokens to train on. Prompts do not, until replies have been sampled."""

    def read(self, piece: Piece) -> list[Segment]:
        """The piece's tokens. The segments' lengths add up to the piece's."""


class Examples(Plannable, Protocol):
    """A set of things to train on. Lengths count positions: n tokens are n - 1 inputs, each with a target."""

    kind: Kind
    count: int
    dropped: int  # how many of those leave nothing to train on
    targets: int  # in all examples together
    fingerprint: str
    slots: int  # what the sampler shuffles; see `pieces_in`

    def ids(self, places: Ids) -> Ids:
        """The ids of the examples at `places`, which run from 0 to below `count`."""

    def lengths(self, ids: Ids) -> Ids:
        """How many positions each example takes. The sampler cuts longer ones than `max_seq_len` into pieces."""

    def pieces_in(self, slots: Ids) -> Pieces:
        """Every piece is in exactly one slot, and a slot holds about one. Examples that are never cut are slots."""

    def longest_segment(self) -> int:
        """The most positions that any token could attend to."""

    def sample_prompt(self, piece: Piece, tokenizer: Tokenizer) -> SamplePrompt:
        """The start of `piece`, for the model to go on from."""

    def warnings(self) -> list[str]:
        """What the user should know of them, such as what is left out."""


class _StoredExamples:
    """A store's documents: all of them, `only` some, or all `without` some. Both lists are sorted."""

    def __init__(self, store: TokenStore, max_seq_len: int, only: Ids | None, without: Ids | None) -> None:
        self.store = store
        self.max_seq_len = max_seq_len
        self.fingerprint = store.fingerprint
        self._only = only
        self._without = np.zeros(0, np.int64) if without is None else without
        self.count = store.examples - len(self._without) if only is None else len(only)
        self.dropped = 0  # examples of which nothing fits a row
        self.targets = self.lost_targets = 0
        self.too_long = 0  # the examples that lose any targets

    @property
    def lost_share(self) -> float:
        """Of the targets, because they do not fit a row."""
        return self.lost_targets / max(1, self.lost_targets + self.targets)

    def ids(self, places: Ids) -> Ids:
        if self._only is not None:
            return self._only[places]
        # Each place moves up by the number of left-out documents at or before it.
        places_of_gaps = self._without - np.arange(len(self._without))
        return places + np.searchsorted(places_of_gaps, places, side="right")

    def warnings(self) -> list[str]:
        return list(self.store.warnings)

    def _includes(self, documents: Ids) -> NDArray[np.bool_]:
        return ~np.isin(documents, self._without) if self._only is None else np.isin(documents, self._only)

    def _span(self, piece: Piece) -> slice:
        """Returns where the piece's inputs, and the one token after them, lie in the store."""
        first = int(self.store.offsets[piece.example]) + piece.start
        return slice(first, first + piece.length + 1)


class Texts(_StoredExamples):
    """Documents in which every token but the first is a target."""

    kind: Kind = "text"

    def __init__(self, store: TokenStore, max_seq_len: int, only: Ids | None = None, without: Ids | None = None):
        super().__init__(store, max_seq_len, only, without)
        if only is None:
            self.targets = len(store.tokens) - len(store) - int(self.lengths(self._without).sum())
        else:
            self.targets = int(self.lengths(only).sum())
        # A slot is a stretch of the store's tokens, with the pieces that begin in it. So no index of pieces is needed.
        self._slot_tokens = min(max_seq_len, len(store.tokens) // len(store))
        # A few chosen documents are their own slots, or finding them would mean going through the whole store.
        self.slots = ceil_div(len(store.tokens), self._slot_tokens) if only is None else len(only)

    def pieces_in(self, slots: Ids) -> Pieces:
        """The pieces whose first token lies in one of `slots`. A document's pieces begin every `max_seq_len` tokens."""
        if self._only is not None:
            return cut(self._only[slots], self.lengths(self._only[slots]), self.max_seq_len)
        starts = np.sort(slots) * self._slot_tokens
        ends = np.minimum(starts + self._slot_tokens, len(self.store.tokens))
        first_documents = self.store.offsets.last_at_or_below(starts)
        counts = self.store.offsets.last_at_or_below(ends - 1) - first_documents + 1
        # From here on, one entry for each document that overlaps each slot.
        documents = first_documents.repeat(counts) + numbers_within(counts)
        offsets, lengths = self.store.offsets[documents], self.lengths(documents)
        # A slot is no longer than a row, so only the document's next piece can begin in it.
        into_document = np.maximum(0, starts.repeat(counts) - offsets)
        piece_starts = into_document + (-into_document) % self.max_seq_len  # rounded up to a whole row
        begins_here = (piece_starts < lengths) & (offsets + piece_starts < ends.repeat(counts))
        pieces = np.stack([documents, piece_starts, np.minimum(lengths - piece_starts, self.max_seq_len)], axis=1)
        return pieces[begins_here & self._includes(documents)]

    def lengths(self, ids: Ids) -> Ids:
        return np.asarray(self.store.offsets[ids + 1] - self.store.offsets[ids] - 1)

    def longest_segment(self) -> int:
        offsets, longest = self.store.offsets.unchecked, 0
        for first in range(0, len(offsets) - 1, CUT_AT_ONCE):
            longest = max(longest, int(np.diff(offsets[first : first + CUT_AT_ONCE + 1]).max()) - 1)
            if longest >= self.max_seq_len:
                return self.max_seq_len
        return longest

    def read(self, piece: Piece) -> list[Segment]:
        tokens = self.store.tokens[self._span(piece)].astype(np.int64)
        return [Segment(tokens[:-1], tokens[1:])]

    def targets_of(self, pieces: Pieces) -> Ids:
        return pieces[:, LENGTH]

    def sample_prompt(self, piece: Piece, tokenizer: Tokenizer) -> SamplePrompt:
        (segment,) = self.read(piece._replace(start=0))
        tokens = segment.inputs[:SAMPLE_PROMPT_TOKENS].tolist()
        return SamplePrompt(tokens, shown=tokens[1:], stop_ids=tokenizer.stop_ids)


class Conversations(_StoredExamples):
    """Conversations, each cut to fit one row, in which only the assistant's tokens are targets."""

    kind: Kind = "chat"

    def __init__(self, store: TokenStore, max_seq_len: int, only: Ids | None = None, without: Ids | None = None):
        super().__init__(store, max_seq_len, only, without)
        self.slots = self.count
        self._lengths = np.zeros(store.examples, np.int32)
        self._targets = np.zeros(store.examples, np.int32)
        for first in range(0, store.examples, CUT_AT_ONCE):
            self._measure(np.arange(first, min(store.examples, first + CUT_AT_ONCE)))

    def _measure(self, documents: Ids) -> None:
        """Work out what a run of neighbouring examples keeps, and add them to the counts."""
        offsets = self.store.offsets[documents[0] : documents[-1] + 2]
        cuts = cut_conversations(self.store.masks[offsets[0] : offsets[-1]], offsets - offsets[0], self.max_seq_len)
        self._lengths[documents] = np.maximum(0, cuts.kept_tokens - 1)
        self._targets[documents] = cuts.kept_targets
        included = self._includes(documents)
        self.targets += int(cuts.kept_targets[included].sum())
        self.lost_targets += int(cuts.lost_targets[included].sum())
        self.dropped += int(np.count_nonzero(cuts.kept_tokens[included] == 0))
        self.too_long += int(np.count_nonzero(cuts.lost_targets[included]))

    def lengths(self, ids: Ids) -> Ids:
        return self._lengths[ids].astype(np.int64)

    def longest_segment(self) -> int:
        return int(self._lengths.max())

    def pieces_in(self, slots: Ids) -> Pieces:
        ids = self.ids(slots)
        return cut(ids, self.lengths(ids), self.max_seq_len)

    def read(self, piece: Piece) -> list[Segment]:
        span = self._span(piece)
        tokens, is_target = self.store.tokens[span].astype(np.int64), self.store.masks[span]
        return [Segment(tokens[:-1], np.where(is_target[1:], tokens[1:], IGNORE))]

    def targets_of(self, pieces: Pieces) -> Ids:
        return self._targets[pieces[:, EXAMPLE]].astype(np.int64)

    def sample_prompt(self, piece: Piece, tokenizer: Tokenizer) -> SamplePrompt:
        segment = self.read(piece)[0]
        first_reply = int((segment.targets != IGNORE).argmax()) + 1
        tokens = segment.inputs[:first_reply].tolist()
        return SamplePrompt(tokens, shown=tokens[-SHOWN_PROMPT_TOKENS:], stop_ids=ChatFormat(tokenizer).stop_ids)

    def warnings(self) -> list[str]:
        if not self.lost_targets:
            return super().warnings()
        note = f"--max-seq-len {self.max_seq_len} cuts off {self.lost_share:.1%} of the assistant's tokens"
        if self.dropped:
            note += f", and all of {self.dropped:,} conversations"
        return [*super().warnings(), note]


def require_targets(examples: Examples, flag: str) -> None:
    """Refuse examples that leave nothing to learn. `flag` is where they came from."""
    if not examples.targets:
        problem = f"no reply in {flag} starts within {examples.max_seq_len} tokens, so no target is left"
        if examples.kind == "pairs":
            problem = f"no pair in {flag} is left ({examples.warnings()[-1]})"
        raise InputError(f"{problem}. Raise --max-seq-len.")
