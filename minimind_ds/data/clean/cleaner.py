"""Clean some files into a folder. It appears whole or not at all, and the inputs are never changed."""

from __future__ import annotations

import json
import os
import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

from minimind_ds import files
from minimind_ds.config.settings import ReadSettings
from minimind_ds.data.clean import rules
from minimind_ds.data.clean.features import Examiner
from minimind_ds.data.clean.overlap import MIN_RUN_WORDS, TestSets
from minimind_ds.data.clean.records import RecordReader, as_line
from minimind_ds.data.clean.verdicts import EXACT, NEAR, OVERLAP, REASONS, Verdicts
from minimind_ds.data.clean.words import folded, words_of
from minimind_ds.data.read import records
from minimind_ds.data.read.corpus import Corpus
from minimind_ds.data.read.formats import BadRecord
from minimind_ds.data.read.listing import CLEANED, KEPT, REMOVED, Selection
from minimind_ds.data.read.records import KNOWN_FIELDS
from minimind_ds.errors import InputError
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
                path = folder / KEPT / f"{number:0{digits}}-{Path(source.name).name.partition('.')[0][:60]}.jsonl"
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
        found = {key: own for own in text.split("\n") if (key := rules.hash_of(own)) in self._verdicts.recurring_lines}
        self._line_texts |= {key: own.rstrip() for key, own in found.items() if key in self._line_texts}
        if not found or not self._strips:
            return line
        value = rules.without_lines(value, text, found)
        self._stripped += 1
        return as_line(value) if words_of(folded(self._text(value))) else None


FORMAT_VERSION = 1
MIN_BYTES_A_WORKER = 8 << 20  # less would not repay starting it


def _require_own_folder(out: Path, names: list[str], inputs: list[Path]) -> None:
    if any(out.resolve() in file.resolve().parents for file in inputs):
        raise InputError(f"--out {out} holds some of the files to read, which are never changed. Choose another.")
    if any(Path(name).expanduser().resolve() in out.resolve().parents for name in names):
        raise InputError(f"--out {out} lies in a folder to read, where it would be read too. Choose one outside.")
    written = {CLEANED, KEPT, *files.read_json(out / CLEANED).get("files", {})} if (out / CLEANED).is_file() else set()
    if out.exists() and (not out.is_dir() or any(str(path.relative_to(out)) not in written for path in out.rglob("*"))):
        raise InputError(f"{out} holds files that `clean` did not write. Choose another --out.")


def _sizes(folder: Path) -> dict[str, int]:
    paths = sorted([*folder.glob(REMOVED), *folder.glob(f"{KEPT}/*")])
    return {str(path.relative_to(folder)): path.stat().st_size for path in paths}


def _require_unedited(out: Path, earlier: dict[str, Any]) -> None:
    """A file that is gone may be written again. One that was edited holds somebody's work."""
    digests = earlier.get("sha256", {})
    for name, size in _sizes(out).items():
        has_other_content = name in digests and files.file_digest(out / name) != digests[name]
        if has_other_content or size != earlier.get("files", {}).get(name):
            raise InputError(
                f"{out / name} was changed after `clean` wrote it, and is left as it is. Choose another --out, or "
                "delete that file to have it written again."
            )


def clean(
    names: list[str],
    out: Path,
    settings: ReadSettings,
    *,
    against: list[str],
    uses_rules: bool,
    strips_boilerplate: bool,
    workers: int,
    warn: Callable[[str], None],
    say: Callable[[str], None],
) -> dict[str, Any]:
    """Returns the summary. A folder that holds this very result stays, and another of ours is replaced if unedited."""
    reader = RecordReader(names, settings)
    # A test set is read as it stands, whatever the flags say of the corpus's fields.
    plainly = ReadSettings(encoding=settings.encoding, skip_bad=settings.skip_bad, text_split=settings.text_split)
    tests = Corpus(
        against, plainly, Selection("held out"), table_columns=[*KNOWN_FIELDS, "premise", "sentence", "sentence_good"]
    )
    held_out = {file.identity for file in tests.files}
    reader.files = [file for file in reader.files if file.identity not in held_out]
    if not reader.files:
        raise InputError("--against names all the files to clean, so nothing would be left")
    _require_own_folder(out, names, [file.path for file in (*reader.files, *tests.files)])
    for note in reader.file_account().notes() + tests.listing.notes:
        say(f"note: {note}")
    key = files.json_digest([reader.identity(), tests.identity(), uses_rules, strips_boilerplate])

    with files.locked(out.resolve()):
        if (out / CLEANED).is_file():
            earlier = files.read_json(out / CLEANED)
            files.require_format(earlier, FORMAT_VERSION, out / CLEANED)
            _require_unedited(out, earlier)
            if (earlier.get("key"), earlier.get("files")) == (key, _sizes(out)):
                return dict(earlier["summary"])
        test_sets = TestSets(tests.raw_records()) if against else None
        if test_sets and test_sets.too_short:
            warn(f"{test_sets.too_short:,} test questions have under {MIN_RUN_WORDS} words, too few to look for alone")
        size = sum(file.size for file in reader.files)
        with files.naming(out), files.atomic_folder(out) as folder:
            verdicts = Verdicts(folder / "work")
            verdicts.folder.mkdir()
            verdicts.decide(
                reader.records(), Examiner(test_sets, uses_rules), min(workers, 1 + size // MIN_BYTES_A_WORKER)
            )
            if not len(verdicts.reasons):
                raise reader.empty_error()
            if packed := reader.tally.counts["marked"]:
                warn(f"{packed:,} records hold several documents between markers. Each is kept or removed whole.")
            for message in reader.tally.other_warnings + reader.file_account().other_warnings:
                warn(message)
            summary = Output(verdicts, test_sets.places if test_sets else [], settings, strips_boilerplate).write(
                folder
            )
            shutil.rmtree(verdicts.folder)
            sizes = _sizes(folder)
            written = {"files": sizes, "sha256": {name: files.file_digest(folder / name) for name in sizes}}
            files.write_json(
                folder / CLEANED, {"format_version": FORMAT_VERSION, "key": key, **written, "summary": summary}
            )
    return summary
