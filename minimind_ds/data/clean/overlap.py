"""The items of test sets and validation files, as runs of words to look for."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from minimind_ds.data.clean.words import Hashes, folded, hashed, longer_runs, runs_of, words_of
from minimind_ds.data.read.formats import wrapped_list
from minimind_ds.data.read.messages import CHAT_FIELDS, QUESTION_FIELDS

RUN_WORDS = 12
MIN_RUN_WORDS = 6  # a question that is shorter than a run is looked for whole, down to this length
# A document must have half of a text's runs, or this many. A single run is often only a stock phrase.
ENOUGH_RUNS = 8
MAX_TEXTS_A_RUN = 5  # a run that more texts have is their set's instruction or licence, and gives nothing away
ASKING = (*QUESTION_FIELDS, *CHAT_FIELDS, "text", "content", "sentence", "sentence_good")
NO_TEXT = ("system", "tools", "role", "from", "id", "idx")
SIEVE_SHIFT = np.uint64(43)


def _texts_in(value: Any) -> Iterator[str]:
    """A test set may have any fields, so all of its strings count, but for a system prompt and the like."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        yield from (text for item in value for text in _texts_in(item))
    elif isinstance(value, dict) and value.get("role", value.get("from")) != "system":
        yield from _texts_in([item for name, item in value.items() if name.lower() not in NO_TEXT])


def _words_in(value: Any) -> list[list[str]]:
    return list(filter(None, (words_of(folded(text)) for text in _texts_in(value))))


def _unwrapped(items: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    for place, item in items:
        is_item = not isinstance(item, dict) or any(name.lower() in ASKING for name in item)
        if wrapper := None if is_item else wrapped_list(item):
            yield from ((f"{place}, record {number}", one) for number, one in enumerate(item[wrapper], 1))
        else:
            yield place, item


class TestSets:
    """It is small enough to go to every process."""

    def __init__(self, items: Iterable[tuple[str, Any]]) -> None:
        """Each item comes with its place."""
        self.places: list[str] = []
        self.too_short = 0  # items whose question cannot be looked for by itself
        self._texts: list[tuple[list[int], int]] = []  # for each text: its items, and how many runs must be found
        self._numbers: dict[bytes, int] = {}  # of the texts, so that a passage with several questions is one
        by_length: dict[int, dict[int, Hashes]] = defaultdict(dict)
        for place, item in _unwrapped(items):
            for words in self._wanted(item):
                hashes, length = hashed(words), min(len(words), RUN_WORDS)
                number = self._numbers.setdefault(hashes.tobytes(), len(self._texts))
                if number == len(self._texts):
                    by_length[length][number] = np.unique(runs_of(hashes, length))
                    self._texts.append(([], ENOUGH_RUNS))
                self._texts[number][0].append(len(self.places))
            self.places.append(place)
        self._runs = {length: self._indexed(length, runs) for length, runs in by_length.items()}
        # By their hashes' first bits most of a corpus's runs can be ruled out, with no search.
        self._may_be_known = np.zeros(1 << (64 - int(SIEVE_SHIFT)), np.bool_)
        for known, _ in self._runs.values():
            self._may_be_known[known >> SIEVE_SHIFT] = True

    def _wanted(self, item: Any) -> list[list[str]]:
        """Short answers occur anywhere, so a short text counts only as the question, or with the others of its item."""
        texts = _words_in(item)
        fields = {name.lower(): value for name, value in item.items()} if isinstance(item, dict) else {}
        question = next(iter(_words_in([fields.get(name) for name in ("premise", *ASKING)]) or texts), [])
        self.too_short += len(question) < MIN_RUN_WORDS
        wanted = [question, *(words for words in texts if len(words) >= RUN_WORDS and words != question)]
        if len(question) < RUN_WORDS and len(texts) > 1:
            wanted.append([word for words in texts for word in words])
        return [words for words in wanted if len(words) >= MIN_RUN_WORDS]

    def _indexed(self, length: int, by_text: dict[int, Hashes]) -> tuple[Hashes, np.ndarray]:
        """The sorted runs, and the first text that has each."""
        if length < RUN_WORDS:  # a short question that many items ask is only their stem
            by_text = {
                number: runs[:0] if len(self._texts[number][0]) > MAX_TEXTS_A_RUN else runs
                for number, runs in by_text.items()
            }
        owners = np.repeat(list(by_text), list(map(len, by_text.values())))
        runs, first, counts = np.unique(np.concatenate(list(by_text.values())), return_index=True, return_counts=True)
        runs, owners = runs[counts <= MAX_TEXTS_A_RUN], owners[first[counts <= MAX_TEXTS_A_RUN]]
        for number, own_runs in Counter(owners.tolist()).items():
            self._texts[number] = self._texts[number][0], min(ENOUGH_RUNS, (own_runs + 1) // 2)
        return runs, owners

    def items_in(self, texts: Sequence[Hashes]) -> list[list[int]]:
        """For each text's words, the items that it overlaps, the one that it overlaps most first."""
        gap = np.zeros(1, np.uint64)  # no item has such a word, so no run that spans two texts is found
        runs = words = np.concatenate([part for text in texts for part in (text, gap)])
        ends = np.cumsum([len(text) + 1 for text in texts])
        matches: set[tuple[int, int, int]] = set()  # of one of `texts`, a text of ours, and which of its runs
        for length in range(2, min(len(words), max(self._runs, default=0)) + 1):
            runs = longer_runs(runs, words)
            if length in self._runs and len(self._runs[length][0]):
                known, owners = self._runs[length]
                starts = np.flatnonzero(self._may_be_known[runs >> SIEVE_SHIFT])
                places = known.searchsorted(runs[starts]).clip(max=len(known) - 1)
                is_known = known[places] == runs[starts]
                starts, places = starts[is_known], places[is_known]
                columns = ends.searchsorted(starts, "right"), owners[places], places
                matches.update(zip(*(column.tolist() for column in columns), strict=True))
        found: list[list[int]] = [[] for _ in texts]
        for (text, ours), count in Counter(match[:2] for match in sorted(matches)).most_common():
            items, enough = self._texts[ours]
            found[text] += items if count >= enough else []
        return found
