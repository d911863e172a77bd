"""Clean some files into a folder. It appears whole or not at all, and the inputs are never changed."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from minimind_ds import files
from minimind_ds.config.settings import ReadSettings
from minimind_ds.data.clean.features import Examiner
from minimind_ds.data.clean.output import Output
from minimind_ds.data.clean.overlap import MIN_RUN_WORDS, TestSets
from minimind_ds.data.clean.records import RecordReader
from minimind_ds.data.clean.verdicts import Verdicts
from minimind_ds.data.read.corpus import Corpus
from minimind_ds.data.read.records import KNOWN_FIELDS
from minimind_ds.data.read.sources import CLEANED, KEPT, REMOVED
from minimind_ds.errors import InputError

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
) -> dict[str, Any]:
    """Returns the summary. A folder that holds this very result stays, and another of ours is replaced if unedited."""
    reader = RecordReader(names, settings)
    # A test set is read as it stands, whatever the flags say of the corpus's fields.
    plainly = ReadSettings(encoding=settings.encoding, skip_bad=settings.skip_bad, text_split=settings.text_split)
    tests = Corpus(against, plainly, table_columns=[*KNOWN_FIELDS, "premise", "sentence", "sentence_good"])
    held_out = {file.resolve() for file in tests.files}
    reader.files = [file for file in reader.files if file.resolve() not in held_out]
    if not reader.files:
        raise InputError("--against names all the files to clean, so nothing would be left")
    _require_own_folder(out, names, [*reader.files, *tests.files])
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
        size = sum(file.stat().st_size for file in reader.files)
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
            for message in reader.tally.warnings + reader.file_account().warnings:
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
