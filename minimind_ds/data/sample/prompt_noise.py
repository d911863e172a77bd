"""Prompts that are a little different in each epoch, so that a model cannot learn a table of labels by heart."""

from __future__ import annotations

import functools
import random

import numpy as np

from minimind_ds.config.batch import IGNORE
from minimind_ds.data.sample.bpe_dropout import SPACES, BpeDropout
from minimind_ds.data.sample.examples import Segment
from minimind_ds.data.sample.labels import LabelledRows
from minimind_ds.data.sample.packing import LENGTH, Piece, Pieces, each_piece
from minimind_ds.data.sample.transform import Occasion, Read, Transform
from minimind_ds.files import json_digest


@functools.lru_cache(maxsize=4)
def _epoch_key(seed: int, epoch: int) -> int:
    return 1 + int(json_digest([seed, epoch])[:7], 16)


class PromptNoise(Transform):
    """Leaves words out, and splits tokens. It spares digits, and whatever all prompts begin and end with."""

    def __init__(self, rows: LabelledRows, word_dropout: float, bpe_dropout: float) -> None:
        self._rows, self._word_dropout = rows, word_dropout
        self._bpe = BpeDropout(rows.store.tokenizer, bpe_dropout)
        self._role = functools.cache(self._role_in_a_word)

    def before_packing(self, pieces: Pieces, occasion: Occasion) -> Pieces:
        pieces = pieces.copy()
        pieces[:, LENGTH] = [len(self.read(self._rows.read, piece, occasion)[0].inputs) for piece in each_piece(pieces)]
        return pieces

    def read(self, plain: Read, piece: Piece, occasion: Occasion) -> list[Segment]:
        [clean], table = plain(piece), self._rows.table
        first, end = table.opening, int((clean.targets != IGNORE).argmax()) + 1 - table.closing
        if end <= first:
            return [clean]
        chance = random.Random(_epoch_key(occasion.seed, occasion.epoch) << 40 | piece.example)
        text = self._bpe.split(self._some_words(clean.inputs[first:end].tolist(), chance), chance)
        inputs = np.concatenate([clean.inputs[:first], np.array(text, np.int64), clean.inputs[end:]])
        if len(inputs) > self._rows.max_seq_len:
            return [clean]
        return [Segment(inputs, np.concatenate([np.full(first + len(text) - 1, IGNORE), clean.targets[end - 1 :]]))]

    def _some_words(self, tokens: list[int], chance: random.Random) -> list[int]:
        kept, is_kept = [], True
        for place, token in enumerate(tokens):
            begins_word, must_stay = self._role(token)
            if begins_word or not place:
                is_kept = chance.random() >= self._word_dropout
            if is_kept or must_stay:
                kept.append(token)
        return kept or tokens

    def _role_in_a_word(self, token: int) -> tuple[bool, bool]:
        """Whether it begins a word, as each token of Chinese does; and whether it is a digit or a template's mark."""
        spelling, text = self._bpe.spellings[token], self._rows.store.tokenizer.decode([token])
        begins_word = spelling.startswith(SPACES) or not (
            (text[:1].isascii() and text[:1].isalpha()) or text[:1] == "\ufffd"
        )
        return begins_word, token in self._bpe.added or any(map(str.isdigit, text))
