"""Spell tokens as shorter ones at random, like BPE dropout (Provilkov et al., 2020).

The text stays the same, but a model cannot learn its tokens by heart, and it learns those of unknown words.
"""

from __future__ import annotations

import functools
import random
from collections.abc import Iterable

from minimind_ds.data.tokenize.tokenizer import BYTE_TOKEN, Tokenizer


class Speller:
    """`share` is the chance that a token is split in two, and each half again."""

    def __init__(self, tokenizer: Tokenizer, share: float) -> None:
        self._share = share
        self._ids = tokenizer.vocabulary
        self.spellings = {number: spelling for spelling, number in self._ids.items()}
        self.added = {token["id"] for token in tokenizer.spec["added_tokens"]}
        self._halves = functools.cache(self._ways_to_split)

    def respelt(self, tokens: Iterable[int], chance: random.Random) -> list[int]:
        """At least as many tokens, for the same text."""
        parts = []
        for token in tokens:
            ways = self._halves(token)
            if ways and chance.random() < self._share:
                parts += self.respelt(ways[int(chance.random() * len(ways))], chance)
            else:
                parts.append(token)
        return parts

    def _ways_to_split(self, token: int) -> list[tuple[int, int]]:
        spelling = self.spellings[token]
        if token in self.added or BYTE_TOKEN.fullmatch(spelling):
            return []
        halves = [(spelling[:place], spelling[place:]) for place in range(1, len(spelling))]
        return [
            (self._ids[left], self._ids[right]) for left, right in halves if left in self._ids and right in self._ids
        ]
