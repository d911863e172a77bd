"""A table's prompts, a little different in each epoch, so that a model cannot learn them by heart."""

from __future__ import annotations

import functools
import random

import numpy as np

from minimind_ds.config.batch import IGNORE
from minimind_ds.config.noise import Noise
from minimind_ds.data.sample.examples import Conversations, Ids, Segment
from minimind_ds.data.sample.labels import LabelTable
from minimind_ds.data.sample.packing import LENGTH, START, Piece, Pieces, each_piece
from minimind_ds.data.store.token_store import TokenStore
from minimind_ds.data.tokenize.tokenizer import BYTE_TOKEN
from minimind_ds.files import json_digest

SPACES = ("▁", "Ġ")  # as SentencePiece and byte-level BPE write one


class NoisyConversations(Conversations):
    """A conversation is never cut into pieces, so here a piece's `start` is the key of its noise, and 0 is none.

    The key goes by the seed and the epoch. So an example is the same on any rank, and after a resume.
    """

    def __init__(self, store: TokenStore, max_seq_len: int, without: Ids, table: LabelTable, noise: Noise) -> None:
        super().__init__(store, max_seq_len, without=without)
        self._table, self._noise = table, noise
        self._ids = store.tokenizer.vocabulary
        self._spellings = {number: spelling for spelling, number in self._ids.items()}
        self._added = {token["id"] for token in store.tokenizer.spec["added_tokens"]}
        self._halves = functools.cache(self._ways_to_split)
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
        text = [
            part
            for token in self._some_words(clean.inputs[first:end].tolist(), chance)
            for part in self._split(token, chance)
        ]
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
        spelling, text = self._spellings[token], self.store.tokenizer.decode([token])
        begins_word = spelling.startswith(SPACES) or not (
            (text[:1].isascii() and text[:1].isalpha()) or text[:1] == "\ufffd"
        )
        return begins_word, token in self._added or any(map(str.isdigit, text))

    def _split(self, token: int, chance: random.Random) -> list[int]:
        """Like BPE dropout (Provilkov et al., 2020). It trains the short tokens that an unknown word is spelt with."""
        ways = self._halves(token)
        if not ways or chance.random() >= self._noise.split:
            return [token]
        return [part for half in ways[int(chance.random() * len(ways))] for part in self._split(half, chance)]

    def _ways_to_split(self, token: int) -> list[tuple[int, int]]:
        spelling = self._spellings[token]
        if token in self._added or BYTE_TOKEN.fullmatch(spelling):
            return []
        halves = [(spelling[:place], spelling[place:]) for place in range(1, len(spelling))]
        return [
            (self._ids[left], self._ids[right]) for left, right in halves if left in self._ids and right in self._ids
        ]
