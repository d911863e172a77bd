"""From a data file to open text: archives, compression and encodings."""

from __future__ import annotations

import codecs
import functools
import io
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from tempfile import TemporaryFile
from typing import IO, TextIO
from zipfile import BadZipFile, ZipFile

from xopen import xopen

from minimind_ds.errors import InputError, MinimindError

HEAD_BYTES = 1 << 16
MAX_UNPACKED_BYTES = 20 * 10**9
COMPRESSED_SUFFIXES = (".gz", ".zst", ".zstd", ".xz", ".bz2")
COLUMNAR_SUFFIXES = (".parquet", ".arrow", ".feather")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
SEEKING_SUFFIXES = (*COLUMNAR_SUFFIXES, *WORKBOOK_SUFFIXES)  # these have rows and no lines, and are read out of order
DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".txt", ".text", ".md", ".csv", ".tsv", *SEEKING_SUFFIXES, ".zip")
ARRAY_SUFFIXES = (".bin", ".idx", ".npy", ".npz", ".pt", ".pth", ".pkl", ".safetensors")
NOT_TEXT = (
    "is not text. If it holds token ids, give the text that they were made from, or a store that `prepare` wrote."
)
NOT_DATA = (
    (rb"version https://git-lfs", "is a Git LFS pointer, not the data. Run `git lfs pull`, or download the file."),
    (rb"(?i)\s*<(!doctype html|html)", "is a web page, probably a failed download. Download the raw file again."),
    (rb"\xd0\xcf\x11\xe0", "is an Excel workbook of the old kind, or has a password. Save it as .xlsx, without one."),
    (rb"7z\xbc\xaf|Rar!|(?s:.{257})ustar", "is an archive. Unpack it: only zip, gzip, zstd, xz and bzip2 are read."),
)


def data_suffix(name: str) -> str:
    """The file's ending, less that of its compression."""
    path = PurePosixPath(name.lower())
    return (path.with_suffix("") if path.suffix in COMPRESSED_SUFFIXES else path).suffix


@dataclass(frozen=True)
class DataFile:
    """A file, or one within a zip archive."""

    path: Path  # on this machine
    name: str  # as the user would name it
    size: int
    member: str = ""  # of the archive at `path`
    sheet: str = ""  # of a workbook, if the user named one

    @classmethod
    def at(cls, path: Path, name: str = "") -> DataFile:
        return cls(path, name or str(path), path.stat().st_size)

    def __str__(self) -> str:
        return f"{self.name}/{self.sheet}" if self.sheet else self.name

    @cached_property
    def suffix(self) -> str:
        return data_suffix(self.name)

    @property
    def identity(self) -> tuple[str, str, str]:
        """The result is the same for all names of one file."""
        return str(self.path.resolve()), self.member, self.sheet.casefold()


def open_archive(source: Path | IO[bytes], name: str, most_bytes: int = MAX_UNPACKED_BYTES) -> ZipFile:
    """A zip file's index tells the unpacked size at once, and zipfile never yields more than that."""
    try:
        archive = ZipFile(source)
    except BadZipFile:
        raise InputError(f"{name} is cut off, or is not what its ending says. Download or copy it again.") from None
    size = sum(member.file_size for member in archive.infolist())
    if size > most_bytes:
        archive.close()
        raise InputError(
            f"{name} would unpack to {size / 1e9:,.1f} GB, over the limit of {most_bytes / 1e9:g} GB. "
            "Unpack an archive yourself, and save a workbook as CSV."
        )
    if any(member.flag_bits & 1 for member in archive.infolist()):
        archive.close()
        raise InputError(f"{name} has a password. Unpack it yourself.")
    return archive


@functools.lru_cache(maxsize=1)
def _kept_open(path: Path, version: object) -> ZipFile:
    """Opening an archive reads its whole index, which must not happen for each of its files."""
    return ZipFile(path)


def _stored_bytes(file: DataFile, cleanup: ExitStack, is_whole: bool) -> IO[bytes]:
    if not file.member:
        # Opened by descriptor, so that xopen goes by the content: browsers unpack a download and keep its name.
        return cleanup.enter_context(os.fdopen(os.open(file.path, os.O_RDONLY), "rb"))
    status = file.path.stat()
    archive = _kept_open(file.path, (status.st_ino, status.st_size, status.st_mtime_ns, os.getpid()))
    member = cleanup.enter_context(archive.open(file.member))
    if not is_whole or file.suffix not in SEEKING_SUFFIXES:
        return member
    # Each step back in an archive would unpack it from the start.
    copy = cleanup.enter_context(TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(member, copy)
    copy.seek(0)
    return copy


@contextmanager
def open_bytes(file: DataFile, is_whole: bool = True) -> Iterator[tuple[IO[bytes], Callable[[], int]]]:
    """The decompressed stream, and a function that tells how much of the file's `size` has been read."""
    is_archive = bool(file.member)
    try:
        with ExitStack() as cleanup:
            raw = _stored_bytes(file, cleanup, is_whole)
            stream = cleanup.enter_context(xopen(raw, "rb", threads=0))
            is_archive |= stream is not raw
            yield stream, raw.tell
    except EOFError:
        raise InputError(f"{file} is cut off: the archive ends early. Download or copy it again.") from None
    except UnicodeError as error:
        raise InputError(f"{file} cannot be decoded ({error}). It may be cut off, or need --encoding.") from None
    except MinimindError:
        raise
    except Exception as error:  # each decompressor has an error class of its own
        if is_archive:
            raise InputError(f"{file} is a damaged archive ({error}). Download or copy it again.") from None
        if isinstance(error, OSError):
            raise InputError(f"cannot read {file}: {error.strerror or error}") from None
        raise


def read_head(file: DataFile, size: int = HEAD_BYTES) -> bytes:
    """The file's first bytes, unpacked. What is plainly not data is refused."""
    if file.suffix in ARRAY_SUFFIXES:
        raise InputError(f"{file} {NOT_TEXT}")
    with open_bytes(file, is_whole=False) as (stream, _):
        head = stream.read(size)
    if head.startswith(b"PK\x03\x04") and file.suffix not in WORKBOOK_SUFFIXES:
        raise InputError(f"{file} is a zip archive or an Excel workbook. Give it the ending .zip or .xlsx.")
    for pattern, problem in NOT_DATA:
        if re.match(pattern, head.removeprefix(codecs.BOM_UTF8)):
            raise InputError(f"{file} {problem}")
    return head


def as_text(stream: IO[bytes], encoding: str) -> TextIO:
    """The stream, decoded."""
    # Undecodable bytes become surrogates, so that the record holding them can be named or skipped.
    return io.TextIOWrapper(stream, encoding=encoding, errors="surrogateescape")


def decoded_head(head: bytes, encoding: str) -> str:
    """A file's first bytes as text, with LF for its line ends. The last character may be cut off."""
    return head.decode(encoding, "replace").replace("\r\n", "\n").replace("\r", "\n")
