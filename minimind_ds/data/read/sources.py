"""From what the user named to open text: folders, globs, compression and encodings."""

from __future__ import annotations

import codecs
import glob
import io
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TextIO

from xopen import xopen

from minimind_ds.errors import InputError, MinimindError

HEAD_BYTES = 1 << 16
COMPRESSED_SUFFIXES = (".gz", ".zst", ".zstd", ".xz", ".bz2")
COLUMNAR_SUFFIXES = (".parquet", ".arrow", ".feather")
DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".txt", ".text", ".md", ".csv", ".tsv", *COLUMNAR_SUFFIXES)
# Files that travel with a data set and are no part of it; then those that Hugging Face `datasets` saves beside Arrow.
COMPANIONS = re.compile(r"(readme|license|licence)(\..*)?|dataset_infos?\.json", re.IGNORECASE)
ARROW_COMPANIONS = re.compile(r"state\.json|dataset_dict\.json|cache-.*\.arrow")
KEPT, REMOVED, CLEANED = "kept", "removed.jsonl", "clean.json"  # in a folder that `clean` wrote
UNKNOWN_ENDING = "have no known ending, and were passed over"
NOT_DATA = (
    (rb"version https://git-lfs", "is a Git LFS pointer, not the data. Run `git lfs pull`, or download the file."),
    (rb"(?i)\s*<(!doctype html|html)", "is a web page, probably a failed download. Download the raw file again."),
    (rb"PK\x03\x04", "is a zip archive or an Excel workbook. Unpack it, or save it as CSV."),
    (rb"7z\xbc\xaf|Rar!|(?s:.{257})ustar", "is an archive. Unpack it: only gzip, zstd, xz and bzip2 are read."),
)


def data_suffix(path: Path) -> str:
    """The file's ending, less that of its compression."""
    inner = path.with_suffix("") if path.suffix.lower() in COMPRESSED_SUFFIXES else path
    return inner.suffix.lower()


@dataclass
class Listing:
    """The files to read, and the others by the reason."""

    files: list[Path] = field(default_factory=list)
    passed_over: dict[str, list[Path]] = field(default_factory=dict)

    def pass_over(self, file: Path, why: str) -> None:
        """`why` follows "N files"."""
        self.passed_over.setdefault(why, []).append(file)


def expand(names: Sequence[str]) -> Listing:
    """The files that files, folders and globs stand for, each once."""
    listing = Listing()
    seen: set[Path] = set()
    for name in names:
        path = Path(name).expanduser()
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))
        if not matches:
            raise InputError(f"{name}: no such file or folder")
        for match in matches:
            if not match.is_dir() and not match.is_file():
                raise InputError(f"{match} is a pipe or a device. Data is read more than once, so save it to a file.")
            for file in _data_files(match, listing) if match.is_dir() else [match]:
                if file.resolve() in seen:
                    listing.pass_over(file, "were named twice, and are read once")
                else:
                    seen.add(file.resolve())
                    listing.files.append(file)
    return listing


def _data_files(folder: Path, listing: Listing) -> list[Path]:
    found = [file for file in sorted(folder.rglob("*")) if file.is_file()]
    # A run or a store may lie inside the data folder, and its JSON files are no data.
    ours = {file.parent for file in found if file.name in ("run.json", "store.json") and file.parent != folder}
    has_arrow = any(file.suffix == ".arrow" for file in found)
    files = []
    for file in found:
        is_hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
        if is_hidden or not ours.isdisjoint(file.parents):
            listing.pass_over(file, "are hidden or belong to a run or a store, and were passed over")
        elif file.name in (REMOVED, CLEANED) and file.with_name(CLEANED).is_file() and file.with_name(KEPT).is_dir():
            listing.pass_over(file, "say what `clean` removed, and were passed over")
        elif COMPANIONS.fullmatch(file.name) or (has_arrow and ARROW_COMPANIONS.fullmatch(file.name)):
            listing.pass_over(file, "describe the data, and were passed over")
        elif data_suffix(file) not in DATA_SUFFIXES:
            listing.pass_over(file, UNKNOWN_ENDING)
        else:
            files.append(file)
    if not files:
        raise InputError(f"{folder} holds no data files ({', '.join(DATA_SUFFIXES)}, plain or compressed)")
    return files


@contextmanager
def open_bytes(path: Path) -> Iterator[tuple[IO[bytes], Callable[[], int]]]:
    """The decompressed stream, and a function that tells how much of the file on disk has been read."""
    is_archive = False
    try:
        # Opened by descriptor, so that xopen goes by the content: browsers unpack a download and keep its name.
        with os.fdopen(os.open(path, os.O_RDONLY), "rb") as raw, xopen(raw, "rb", threads=0) as stream:
            is_archive = stream is not raw
            yield stream, raw.tell
    except EOFError:
        raise InputError(f"{path} is cut off: the archive ends early. Download or copy it again.") from None
    except UnicodeError as error:
        raise InputError(f"{path} cannot be decoded ({error}). It may be cut off, or need --encoding.") from None
    except MinimindError:
        raise
    except Exception as error:  # each decompressor has an error class of its own
        if is_archive:
            raise InputError(f"{path} is a damaged archive ({error}). Download or copy it again.") from None
        if isinstance(error, OSError):
            raise InputError(f"cannot read {path}: {error.strerror or error}") from None
        raise


def read_head(path: Path) -> bytes:
    """The file's first bytes, unpacked. What is plainly not data is refused."""
    with open_bytes(path) as (stream, _):
        head = stream.read(HEAD_BYTES)
    for pattern, problem in NOT_DATA:
        if re.match(pattern, head.removeprefix(codecs.BOM_UTF8)):
            raise InputError(f"{path} {problem}")
    return head


def as_text(stream: IO[bytes], encoding: str) -> TextIO:
    """The stream, decoded."""
    # Undecodable bytes become surrogates, so that the record holding them can be named or skipped.
    return io.TextIOWrapper(stream, encoding=encoding, errors="surrogateescape")
