"""BPE dropout (Provilkov et al., 2020): spell tokens as shorter ones at random.

The text stays the same, but a model cannot learn its tokens by heart, and it learns those of unknown words.
"""

from __future__ import annotations

import functools
import random

import numpy as np

from minimind_ds.data.sample.examples import Segment
from minimind_ds.data.sample.packing import Piece
from minimind_ds.data.sample.transform import Occasion, Read, Transform
from minimind_ds.data.tokenize.tokenizer import BYTE_TOKEN, Tokenizer

SPACES = ("▁", "Ġ")  # as SentencePiece and byte-level BPE write one


class BpeDropout(Transform):
    """`share` is the chance that a token is split in two or a character into its bytes, and each part again.

    As a transform it is for text, in a run's early steps.
    """

    def __init__(self, tokenizer: Tokenizer, share: float) -> None:
        self._share = share
        self._ids = tokenizer.vocabulary
        self.spellings = {number: spelling for spelling, number in self._ids.items()}
        self.added = {token["id"] for token in tokenizer.spec["added_tokens"]}

    def read(self, plain: Read, piece: Piece, occasion: Occasion) -> list[Segment]:
        """The plan has fixed the length, so what has grown past it is left out this time, at one end or the other."""
        [text], (_, chance) = plain(piece), occasion.chance_for(piece)
        if not occasion.is_early:
            return [text]
        tokens, count = self.split([*text.inputs.tolist(), int(text.targets[-1])], chance), len(text.inputs) + 1
        kept = np.array(tokens[:count] if chance.random() < 0.5 else tokens[-count:], np.int64)
        return [text._replace(inputs=kept[:-1], targets=kept[1:])]

    def split(self, tokens: list[int], chance: random.Random) -> list[int]:
        """Returns at least as many tokens, for the same text."""
        # A fast card reads two million tokens a second, so this loop calls and looks up as little as it can.
        parts, pending, ways_of, draw, share = [], tokens[::-1], self._ways, chance.random, self._share
        while pending:
            token = pending.pop()
            ways = ways_of[token]
            if ways and draw() < share:
                pending += ways[int(draw() * len(ways))][::-1]
            else:
                parts.append(token)
        return parts

    @functools.cached_property
    def _ways(self) -> dict[int, list[tuple[int, ...]]]:
        return {token: self._ways_to_split(token) for token in self.spellings}

    def _ways_to_split(self, token: int) -> list[tuple[int, ...]]:
        spelling = self.spellings[token]
        if token in self.added or BYTE_TOKEN.fullmatch(spelling):
            return []
        ways = [[spelling[:place], spelling[place:]] for place in range(1, len(spelling))]
        # Most tokens of Chinese are one character. Its bytes are also how every rare character is spelt.
        if len(spelling) == 1 and not spelling.isascii() and spelling not in SPACES:
            ways.append([f"<0x{byte:02X}>" for byte in spelling.encode()])
        return [tuple(self._ids[part] for part in way) for way in ways if all(part in self._ids for part in way)]
