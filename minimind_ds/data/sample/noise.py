"""Examples that are a little different in each epoch, so that a model cannot learn them by heart."""

from __future__ import annotations

import functools
import random
from dataclasses import dataclass

import numpy as np

from minimind_ds.config.batch import IGNORE
from minimind_ds.config.noise import Noise
from minimind_ds.data.sample.examples import Conversations, Ids, Readable, Segment
from minimind_ds.data.sample.labels import LabelTable
from minimind_ds.data.sample.packing import LENGTH, START, Piece, Pieces, each_piece
from minimind_ds.data.sample.spelling import SPACES, Speller
from minimind_ds.data.store.token_store import TokenStore
from minimind_ds.files import json_digest


@dataclass
class Keyed:
    """Gives each piece of one epoch a key for its dropout. With a `speller`, that also decides how a text is spelt."""

    examples: Readable
    epoch_key: str
    speller: Speller | None

    def __post_init__(self) -> None:
        self.max_seq_len = self.examples.max_seq_len

    def targets_of(self, pieces: Pieces) -> Ids:
        return self.examples.targets_of(pieces)

    def read(self, piece: Piece) -> list[Segment]:
        chance = random.Random(f"{self.epoch_key} {piece.example} {piece.start}")
        segments = [segment._replace(key=chance.getrandbits(62)) for segment in self.examples.read(piece)]
        return [_respelt(segment, self.speller, chance) for segment in segments] if self.speller else segments


def _respelt(text: Segment, speller: Speller, chance: random.Random) -> Segment:
    """The plan has fixed its length, so what has grown past that is left out this time, at one end or the other."""
    tokens, count = speller.respelt([*text.inputs.tolist(), int(text.targets[-1])], chance), len(text.inputs) + 1
    kept = np.array(tokens[:count] if chance.random() < 0.5 else tokens[-count:], np.int64)
    return text._replace(inputs=kept[:-1], targets=kept[1:])


class NoisyConversations(Conversations):
    """A table of labels.

    A conversation is never cut into pieces, so here a piece's `start` is the key of its noise, and 0 is none.

    The key goes by the seed and the epoch. So an example is the same on any rank, and after a resume.
    """

    def __init__(self, store: TokenStore, max_seq_len: int, without: Ids, table: LabelTable, noise: Noise) -> None:
        super().__init__(store, max_seq_len, without=without)
        self._table, self._noise = table, noise
        self._speller = Speller(store.tokenizer, noise.split)
        self._role = functools.cache(self._role_in_a_word)

    def varied(self, pieces: Pieces, seed: int, epoch: int) -> Pieces:
        """The pieces as they are in that epoch."""
        pieces = pieces.copy()
        pieces[:, START] = 1 + int(json_digest([seed, epoch])[:7], 16)
        pieces[:, LENGTH] = [len(self.read(piece)[0].inputs) for piece in each_piece(pieces)]
        return pieces

    def read(self, piece: Piece) -> list[Segment]:
        [clean] = super().read(Piece(piece.example, 0, int(self._lengths[piece.example])))
        first, end = self._table.opening, int((clean.targets != IGNORE).argmax()) + 1 - self._table.closing
        if not piece.start or end <= first:
            return [clean]
        chance = random.Random(piece.start << 40 | piece.example)
        text = self._speller.respelt(self._some_words(clean.inputs[first:end].tolist(), chance), chance)
        inputs = np.concatenate([clean.inputs[:first], np.array(text, np.int64), clean.inputs[end:]])
        if len(inputs) > self.max_seq_len:
            return [clean]
        return [Segment(inputs, np.concatenate([np.full(first + len(text) - 1, IGNORE), clean.targets[end - 1 :]]))]

    def _some_words(self, tokens: list[int], chance: random.Random) -> list[int]:
        kept, is_kept = [], True
        for place, token in enumerate(tokens):
            begins_word, must_stay = self._role(token)
            if begins_word or not place:
                is_kept = chance.random() >= self._noise.deleted
            if is_kept or must_stay:
                kept.append(token)
        return kept or tokens

    def _role_in_a_word(self, token: int) -> tuple[bool, bool]:
        """Whether it begins a word, as each token of Chinese does; and whether it is a digit or a template's mark."""
        spelling, text = self._speller.spellings[token], self.store.tokenizer.decode([token])
        begins_word = spelling.startswith(SPACES) or not (
            (text[:1].isascii() and text[:1].isalpha()) or text[:1] == "\ufffd"
        )
        return begins_word, token in self._speller.added or any(map(str.isdigit, text))
