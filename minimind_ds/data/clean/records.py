"""The records of some files as they stand, each with the document that `train` would make of it."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from minimind_ds.data.read import records
from minimind_ds.data.read.corpus import Corpus
from minimind_ds.data.read.documents import Document
from minimind_ds.data.read.formats import BadRecord
from minimind_ds.data.read.records import Reading, WrongFields


class Record(NamedTuple):
    """One record of the input."""

    file: Path
    place: str
    value: Any  # for one that cannot be read, what is wrong with it
    document: Document | None  # None if there is nothing to train on
    is_bad: bool = False


class RecordReader(Corpus):
    """Unlike `train` it takes all kinds of record together, prompts too, and it hands on the bad ones that it skips."""

    _value: Any = None
    _skipped: list[tuple[str, BadRecord]]

    def records(self) -> Iterator[Record]:
        self._skipped = []
        with self._progress_bar("reading") as bar:
            for file in self.files:
                for line, value in self._values(file, bar):
                    for place, reading in self._readings(self._place(file, line), value):
                        yield from self._bad_records(file)
                        self.tally.styles[reading.style] += 1
                        yield Record(file, place, self._value, reading.document)
                    yield from self._bad_records(file)

    def reject(self, place: str, problem: BadRecord) -> None:
        super().reject(place, problem)
        self._skipped.append((place, problem))

    def _bad_records(self, file: Path) -> Iterator[Record]:
        while self._skipped:
            place, problem = self._skipped.pop(0)
            yield Record(file, place, {"problem": str(problem)}, None, is_bad=True)

    def _interpret(self, value: Any) -> Reading:
        self._value = value
        try:
            reading = super()._interpret(value)
        except WrongFields:
            with suppress(WrongFields):
                return records.interpret_as_prompt(value, self.settings)
            raise
        return records.interpret_as_prompt(value, self.settings) if reading.is_prompt else reading


def as_line(value: Any) -> bytes:
    """A record as one line of JSON. A plain text gets a field."""
    record = {"text": value} if isinstance(value, str) else value
    return json.dumps(record, ensure_ascii=False, default=str).encode(errors="backslashreplace") + b"\n"
