"""The documents of a set of files, one at a time, with a count of all that was dropped or changed."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from minimind_ds.config.kinds import Kind
from minimind_ds.config.settings import ReadSettings
from minimind_ds.data.read import formats, sources
from minimind_ds.data.read.formats import BadRecord
from minimind_ds.data.read.records import KNOWN_FIELDS, Conversation, interpret
from minimind_ds.errors import InputError

# Upstream's pretraining rows: several documents, each between these markers.
MARKERS = (("<|im_start|>", "<|im_end|>"), ("<s>", "</s>"))
# Lost bytes, and UTF-8 that was once read as GBK or as Latin-1.
GARBLED = re.compile("\ufffd{2}|锟斤拷|烫烫烫|鐨勬|锛屾|â€[™œ“”]|(?:[ä-é][\x80-\xbf€-™Œ-ž]{2}){2}|Ã[©¨¤¶¼]|\0")
COUNTERS = {
    "empty": "null or empty, dropped",
    "bad": "bad, skipped",
    "marked": "held document markers, taken as boundaries (--no-split-markers keeps them as text)",
    "garbled": "look garbled by a wrong encoding, and were kept",
}


def split_at_markers(text: str) -> list[str] | None:
    """The documents of a marked row, or None when markers do not frame the text and so are part of it."""
    row = text.strip()
    for opener, closer in MARKERS:
        # </s> alone is also an HTML tag, so it counts only with its opener.
        if row.endswith(closer) and (row.startswith(opener) or closer == "<|im_end|>"):
            parts = (part.strip().removeprefix(opener).strip() for part in row.split(closer))
            return [part for part in parts if part]
    return None


class Corpus:
    """The files that `names` stand for. Its counts are those of the last pass through `documents`."""

    def __init__(self, names: Sequence[str], settings: ReadSettings, on_progress: Callable[[], None] = lambda: None):
        self.files = sources.expand(names)
        self.settings, self.on_progress = settings.reading(), on_progress
        self.kind: Kind | None = None
        self.styles: Counter[str] = Counter()
        self.counts: Counter[str] = Counter()
        self.first_example: dict[str, str] = {}

    def identity(self) -> object:
        """Changes whenever reading again could give other documents."""
        stats = [(file.resolve(), file.stat()) for file in self.files]
        return [[str(path), stat.st_size, stat.st_mtime_ns] for path, stat in stats], self.settings.model_dump()

    def documents(self, activity: str) -> Iterator[tuple[str, str | Conversation]]:
        """Yield (where it stands, document)."""
        for tally in (self.styles, self.counts, self.first_example):
            tally.clear()
        total = sum(file.stat().st_size for file in self.files)
        found = False
        with tqdm(total=total, desc=activity, unit="B", unit_scale=True, leave=False, disable=None) as bar:
            for file in self.files:
                for line, value in self._values(file, bar):
                    place = f"{file}, {'row' if sources.data_suffix(file) == '.parquet' else 'line'} {line}"
                    for document in self._interpret(place, value):
                        found = True
                        yield place, document
        if not found:
            raise self.empty_error()

    def empty_error(self) -> InputError:
        """For when nothing is left to train on."""
        names = ", ".join(map(str, self.files[:3])) + (", ..." if len(self.files) > 3 else "")
        return InputError("\n  ".join([f"{names}: the corpus is empty, with no text to train on", *self.notes()]))

    def notes(self) -> list[str]:
        """What was dropped or changed, in words."""
        return [
            f"{self.counts[name]:,} records {meaning}; first: {self.first_example[name]}"
            for name, meaning in COUNTERS.items()
            if self.counts[name]
        ]

    def reject(self, place: str, problem: BadRecord) -> None:
        """Refuse a bad record or, with --skip-bad, count it."""
        if not self.settings.skip_bad:
            raise InputError(f"{place}: {problem}. To count such records and go on, pass --skip-bad.")
        self._count("bad", f"{place}: {problem}")

    def _count(self, name: str, example: str) -> None:
        self.counts[name] += 1
        self.first_example.setdefault(name, example)

    def _interpret(self, place: str, value: object) -> Sequence[str | Conversation]:
        try:
            if isinstance(value, BadRecord):
                raise value
            style, document = interpret(value, self.settings.text_field)
        except BadRecord as problem:
            self.reject(place, problem)
            return []
        if document is None:
            self._count("empty", place)
            return []
        kind: Kind = "text" if isinstance(document, str) else "chat"
        if self.kind not in (None, kind):
            raise InputError(
                f"{place}: {style} after {next(iter(self.styles))}. Text and conversations train in separate runs."
            )
        self.kind = kind
        self.styles[style] += 1
        texts = [document] if isinstance(document, str) else [message["content"] for message in document.messages]
        if any("\0" in text if text.isascii() else GARBLED.search(text) for text in texts):
            self._count("garbled", place)
        if isinstance(document, str) and self.settings.split_markers:
            parts = split_at_markers(document)
            if parts is not None:
                self._count("marked", place)
                return parts
        return [document]

    def _values(self, file: Path, bar: tqdm) -> formats.Values:
        head, done_before = sources.read_head(file), bar.n
        with sources.open_bytes(file) as (stream, bytes_read):
            if head.startswith(b"PAR1") or sources.data_suffix(file) == ".parquet":
                values = formats.read_parquet(stream, file)
            else:
                encoding = sources.encoding_of(file, head, self.settings.encoding)
                opening = re.sub("\r\n?", "\n", head.decode(encoding, "replace"))
                values = self._parse(file, sources.as_text(stream, encoding), opening)
            for count, value in enumerate(values):
                if count % 256 == 0:
                    self.on_progress()
                    bar.update(done_before + bytes_read() - bar.n)
                yield value
        bar.update(done_before + file.stat().st_size - bar.n)

    def _parse(self, file: Path, text: TextIO, head: str) -> formats.Values:
        suffix, field = sources.data_suffix(file), self.settings.text_field
        if not head.strip() and len(head) < 1000:
            return iter(())
        if suffix in (".csv", ".tsv"):
            return formats.read_table(text, head, [field.strip().lower()] if field else KNOWN_FIELDS, file)
        if suffix in (".jsonl", ".ndjson", ".json") or re.match(r'\s*(\[\s*)?\{\s*"', head):
            return formats.read_json(text, head, file)
        return formats.read_text(text, self.settings.text_split)
