"""Write the kept and the removed records, and sum up what went and why."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from minimind_ds.config.settings import ReadSettings
from minimind_ds.data.clean import boilerplate, rules
from minimind_ds.data.clean.records import as_line
from minimind_ds.data.clean.verdicts import EXACT, NEAR, OVERLAP, REASONS, Verdicts
from minimind_ds.data.clean.words import folded, words_of
from minimind_ds.data.read import records
from minimind_ds.data.read.formats import BadRecord
from minimind_ds.data.read.sources import KEPT, REMOVED
from minimind_ds.files import sync

SHOWN_CHARACTERS = 120
SHOWN_LINES = 20


class Output:
    """`kept/` has a file for each input file, so that texts and conversations stay apart."""

    def __init__(self, verdicts: Verdicts, test_places: Sequence[str], settings: ReadSettings, strips: bool) -> None:
        self._verdicts, self._test_places, self._settings, self._strips = verdicts, test_places, settings, strips
        self._removed: Counter[str] = Counter()
        self._examples: dict[str, dict[str, str]] = {}
        self._stripped = 0
        most_common = Counter(verdicts.recurring_lines).most_common(SHOWN_LINES)
        self._line_texts: dict[bytes, str | None] = dict.fromkeys(line for line, _ in most_common)

    def write(self, folder: Path) -> dict[str, Any]:
        """Returns the summary."""
        verdicts = self._verdicts
        (folder / KEPT).mkdir()
        digits = len(str(len(verdicts.file_starts)))
        bounds = [*verdicts.file_starts, len(verdicts.reasons)]
        with verdicts.spool.open("rb") as spool, (folder / REMOVED).open("wb") as removed:
            for number, source in enumerate(verdicts.file_starts.values()):
                path = folder / KEPT / f"{number:0{digits}}-{source.name.partition('.')[0][:60]}.jsonl"
                with path.open("wb") as kept:
                    for record in range(bounds[number], bounds[number + 1]):
                        self._write_record(record, spool, kept, removed)
                sync(path)
                if not path.stat().st_size:
                    path.unlink()
        lines = [{"line": text, "documents": verdicts.recurring_lines[line]} for line, text in self._line_texts.items()]
        return {
            "documents": len(verdicts.reasons),
            "kept": len(verdicts.reasons) - self._removed.total(),
            "removed": dict(self._removed.most_common()),
            "examples": self._examples,
            "test_items": [self._test_places[item] for item in sorted(verdicts.test_items)],
            "boilerplate": {"lines": len(verdicts.recurring_lines), "most_common": lines, "stripped": self._stripped},
        }

    def _write_record(self, record: int, spool: IO[bytes], kept: IO[bytes], removed: IO[bytes]) -> None:
        place, line = spool.readline(), spool.readline()
        reason, cause = REASONS[self._verdicts.reasons[record]], int(self._verdicts.causes[record])
        if reason is None and self._verdicts.recurring_lines and (self._strips or None in self._line_texts.values()):
            stripped = self._without_boilerplate(line)
            reason, line = (None, stripped) if stripped else (rules.NO_TEXT, line)
        if reason is None:
            kept.write(line)
            return
        account = {"reason": reason, "place": json.loads(place)[0]}
        if reason in (EXACT, NEAR):
            start, end = self._verdicts.offsets[cause : cause + 2]
            account["copy_of"] = json.loads(os.pread(spool.fileno(), min(end - start, 1 << 14), start).split(b"\n")[0])[
                0
            ]
        elif reason == OVERLAP:
            account["test_item"] = self._test_places[cause]
        value = json.loads(line)
        is_flat = isinstance(value, dict) and account.keys().isdisjoint(value)
        removed.write(as_line(account | (value if is_flat else {"record": value})))
        self._removed[reason] += 1
        if reason not in self._examples:
            self._examples[reason] = account | {
                "start": (self._text(value) or line.decode()).strip()[:SHOWN_CHARACTERS]
            }

    def _text(self, value: Any) -> str:
        """Empty unless the record is a text."""
        try:
            document = records.interpret(value, self._settings).document
        except BadRecord:
            return ""
        return document if isinstance(document, str) else ""

    def _without_boilerplate(self, line: bytes) -> bytes | None:
        """None if nothing is left. It also learns what the most common lines say."""
        value = json.loads(line)
        text = self._text(value)
        found = {
            key: own for own in text.split("\n") if (key := boilerplate.hash_of(own)) in self._verdicts.recurring_lines
        }
        self._line_texts |= {key: own.rstrip() for key, own in found.items() if key in self._line_texts}
        if not found or not self._strips:
            return line
        value = boilerplate.without_lines(value, text, found)
        self._stripped += 1
        return as_line(value) if words_of(folded(self._text(value))) else None
