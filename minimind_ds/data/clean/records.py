"""The records of some files as they stand, each with the document that `train` would make of it."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from minimind_ds.data.read import records
from minimind_ds.data.read.corpus import Corpus
from minimind_ds.data.read.documents import Document
from minimind_ds.data.read.formats import BadRecord
from minimind_ds.data.read.plain_text import split_at_markers
from minimind_ds.data.read.records import Reading, WrongFields
from minimind_ds.data.read.sources import DataFile


class Record(NamedTuple):
    """One record of the input."""

    file: DataFile
    place: str
    value: Any  # for one that cannot be read, what is wrong with it
    document: Document | None  # None if there is nothing to train on
    is_bad: bool = False


class RecordReader(Corpus):
    """Unlike `train` it takes all kinds of record together, prompts too, and it hands on the bad ones that it skips."""

    _value: Any = None
    _skipped: list[tuple[str, Any]]

    def records(self) -> Iterator[Record]:
        self._skipped = []
        with self._progress_bar("reading") as bar:
            for file in self.files:
                for line, value in self._values(file, bar):
                    self._value = None  # what cannot even be parsed has none
                    for place, reading in self._readings(self._place(file, line), value):
                        yield from self._bad_records(file)
                        self.tally.styles[reading.style] += 1
                        if isinstance(reading.document, str) and len(split_at_markers(reading.document) or "") > 1:
                            self.tally.count("marked", place)
                        yield Record(file, place, self._as_object(self._value), reading.document)
                    yield from self._bad_records(file)

    def _as_object(self, value: Any) -> Any:
        """A line of a file of JSON lines must be an object, to be read in the same way."""
        if isinstance(value, list):
            return {"messages": value}
        return value if isinstance(value, dict) else {self.settings.text_field or "text": value}

    def reject(self, place: str, problem: BadRecord) -> None:
        super().reject(place, problem)
        self._skipped.append((place, {"problem": str(problem), "record": self._value}))

    def _bad_records(self, file: DataFile) -> Iterator[Record]:
        while self._skipped:
            place, account = self._skipped.pop(0)
            yield Record(file, place, account, None, is_bad=True)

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
    """A record as one line of JSON."""
    return json.dumps(value, ensure_ascii=False, default=str).encode(errors="backslashreplace") + b"\n"
