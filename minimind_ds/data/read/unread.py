"""The account of the fields that are not read, and whether any of them matters."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

JUDGING_FIELD = re.compile(
    r"(.*[._])?(labels?|scores?|ratings?|rewards?|rank|weight|loss|masked|mask|quality|correct|correctness|helpful"
    r"|helpfulness|good|bad|accepted|verified|preferred|preference|chosen|rejected|winner)(_.*)?"
)
MEDIA_FIELD = re.compile(r"(.*\.)?(image|video|audio)s?(_url|_path)?")
BOOKKEEPING_FIELD = re.compile(
    r"(.*[._ ])?(u?u?id|idx|index|url|hash|md5|sha\d*|seed|date|time|timestamp|at)"
    r"|序号|编号|时间|日期|文件名|file_?name|(unnamed|original_).*|"
)
CONTEXT_FIELDS = ("premise", "passage", "article", "story")  # however short they are
MUCH_TEXT_SHARE = 0.2  # of what is trained on
FEW_CHARACTERS = 10  # in a record. That is a name or a category, however short the record is
MAX_FIELDS, MAX_REMEMBERED = 200, 1000


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings(inner)


class UnreadFields:
    """Memory is bounded: only the first values of the first fields are remembered."""

    def __init__(self) -> None:
        self.records: Counter[str] = Counter()
        self.characters: Counter[str] = Counter()
        self._new_characters: Counter[str] = Counter()  # of values that neither recur nor repeat what is read
        self._values: dict[str, set[int]] = {}
        self._read_characters = self._asking_records = 0
        self._questions: set[int] = set()

    def add(self, unread: list[tuple[str, Any]], read: Sequence[str] = (), question: str | None = None) -> None:
        """One record's, with the texts that were `read` of it. With none, as of a dropped record, it only counts."""
        self._read_characters += sum(map(len, read))
        if question is not None and self._asking_records < MAX_REMEMBERED:
            self._asking_records += 1
            self._questions.add(hash(question))
        names = set()
        for name, value in unread:
            if name not in self.records and len(self.records) >= MAX_FIELDS:
                name = "(others)"
            self.records[name] += name not in names
            names.add(name)
            # Ids, URLs and dates are ASCII without a space, and count as no text.
            texts = [text for text in _strings(value) if " " in text or not text.isascii()]
            self.characters[name] += sum(map(len, texts))
            known, key = self._values.setdefault(name, set()), hash(str(value))
            # Some data sets also have each record written out as one text.
            is_whole_record = any(all(line in text for one in read for line in one.split("\n")) for text in texts)
            if read and key not in known and not (is_whole_record and question):
                self._new_characters[name] += sum(len(text) for text in texts if not any(text in one for one in read))
                if len(known) < MAX_REMEMBERED:
                    known.add(key)

    def why_needed(self, name: str) -> str | None:
        """What the records lose without that field. None if they can do without it."""
        if MEDIA_FIELD.fullmatch(name):
            return "the model would learn to speak of what it cannot see"
        if name in CONTEXT_FIELDS and self._asking_records and self._new_characters[name]:
            return "the question is about it"
        if BOOKKEEPING_FIELD.fullmatch(name) or JUDGING_FIELD.fullmatch(name):
            return None
        if len(self._questions) <= self._asking_records / 2 < len(self._values[name]) and self._asking_records:
            return "without it most prompts are the same"
        if self._new_characters[name] > max(
            MUCH_TEXT_SHARE * self._read_characters, FEW_CHARACTERS * self.records[name]
        ):
            return f"it holds {self.characters[name]:,} characters"
        return None
