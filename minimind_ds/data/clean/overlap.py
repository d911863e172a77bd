"""The items of test sets and validation files, as runs of words to look for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from minimind_ds.data.clean.words import Hashes, folded, hashed, longer_runs, runs_of, words_of

RUN_WORDS = 12
MIN_RUN_WORDS = 6  # a question that is shorter than a run is looked for whole, down to this length
MAX_ITEMS_A_RUN = 5  # a run that more items have is their set's instruction or licence, and gives nothing away


def _texts_in(value: Any) -> Iterator[str]:
    """A test set may have any fields, so all of its strings count, but for a system prompt and tools."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        yield from (text for item in value for text in _texts_in(item))
    elif isinstance(value, dict) and value.get("role", value.get("from")) != "system":
        yield from _texts_in([item for name, item in value.items() if name not in ("system", "tools")])


class TestSets:
    """It is small enough to go to every process."""

    def __init__(self, items: Iterable[tuple[str, Any]]) -> None:
        """Each item comes with its place."""
        self.places: list[str] = []
        self.too_short = 0  # items that cannot be looked for
        by_length: dict[int, list[tuple[Hashes, int]]] = {}
        for place, item in items:
            texts = [words for text in _texts_in(item) if len(words := words_of(folded(text))) >= MIN_RUN_WORDS]
            self.too_short += not texts
            # Of the short texts only the first counts, which is the question. Short answers occur anywhere.
            for words in (words for number, words in enumerate(texts) if len(words) >= RUN_WORDS or not number):
                length = min(len(words), RUN_WORDS)
                by_length.setdefault(length, []).append((runs_of(hashed(words), length), len(self.places)))
            self.places.append(place)
        self._runs = {length: self._indexed(runs) for length, runs in by_length.items()}

    @staticmethod
    def _indexed(each: list[tuple[Hashes, int]]) -> tuple[Hashes, np.ndarray]:
        """The sorted runs, and the first item that has each."""
        distinct = [np.unique(runs) for runs, _ in each]
        owners = np.repeat([item for _, item in each], list(map(len, distinct)))
        runs, first, counts = np.unique(np.concatenate(distinct), return_index=True, return_counts=True)
        return runs[counts <= MAX_ITEMS_A_RUN], owners[first[counts <= MAX_ITEMS_A_RUN]]

    def items_in(self, words: Hashes) -> list[int]:
        """The items that share a run with these words, the one that shares most first."""
        found, runs = [], words
        for length in range(2, min(len(words), max(self._runs, default=0)) + 1):
            runs = longer_runs(runs, words)
            if length in self._runs and len(self._runs[length][0]):
                known, owners = self._runs[length]
                places = known.searchsorted(runs).clip(max=len(known) - 1)
                found += owners[places[known[places] == runs]].tolist()
        return [item for item, _ in Counter(found).most_common()]
