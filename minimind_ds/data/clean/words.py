"""A text's words as numbers, in any language. A Chinese or Japanese character counts as one word."""

from __future__ import annotations

import re
import unicodedata
import zlib

import numpy as np
from numpy.typing import NDArray

WORD = re.compile(r"[\u2e80-\u2fff\u3040-\u9fff]|[^\W\u2e80-\u9fff]+")
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
Hashes = NDArray[np.uint64]


def folded(text: str) -> str:
    """Returns the text with one letter case, and full-width characters as the usual ones."""
    return text.lower() if text.isascii() else unicodedata.normalize("NFKC", text).casefold()


def words_of(text: str) -> list[str]:
    """Returns the words of a folded text, without its punctuation."""
    return WORD.findall(text)


def hashed(words: list[str]) -> Hashes:
    """The hash is the same in every process."""
    return np.fromiter(map(zlib.crc32, " ".join(words).encode().split()), np.uint64)


def longer_runs(runs: Hashes, words: Hashes) -> Hashes:
    """Turns a hash for each run of n neighbouring words into one for each run of n + 1."""
    return runs[:-1] * MULTIPLIER + words[len(words) - len(runs) + 1 :]


def runs_of(words: Hashes, length: int) -> Hashes:
    """A hash for each run of that many neighbouring words."""
    runs = words
    for _ in range(length - 1):
        runs = longer_runs(runs, words)
    return runs
