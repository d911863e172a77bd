"""The token store: a corpus tokenised once, and memory-mapped. docs/contributing/formats.md describes the files."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, NoReturn

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, PositiveInt, ValidationError

from minimind_ds.config.kinds import KINDS, Kind
from minimind_ds.data.store.checksums import CHECKSUM_TYPE, CheckedArray, block_count
from minimind_ds.data.tokenize.tokenizer import Tokenizer
from minimind_ds.data.tokenize.tokenizer_files import load_tokenizer
from minimind_ds.errors import InputError
from minimind_ds.files import file_digest, json_digest, read_json, require_format

FORMAT_VERSION = 1
MANIFEST, CHECKSUMS = "store.json", "checksums.bin"
ARRAYS = ("tokens.bin", "offsets.bin", "masks.bin")
STORE_FILES = (MANIFEST, CHECKSUMS, *ARRAYS, "tokenizer.json", "tokenizer_config.json", "tokenizer.model")
# A store up to this size is checked whole when it is opened. A larger one is checked as it is read.
CHECKED_AT_ONCE_BYTES = 1 << 28


class StoreDamaged(InputError):
    """A store's files are not what was written."""

    def __init__(self, finding: str, remedy: str = "") -> None:
        super().__init__(f"{finding} {remedy}".strip())
        self.finding = finding


class Manifest(BaseModel):
    """store.json. The defaults are true of the stores that the first release made."""

    format_version: int = FORMAT_VERSION
    kind: Kind
    documents: PositiveInt
    tokens: PositiveInt
    dtype: Literal["<u2", "<u4"]
    fingerprint: str
    tokenizer_fingerprint: str
    source_key: str
    records: dict[str, int]  # by style
    counts: dict[str, int]
    notes: list[str]  # the stored name of its warnings
    reader_version: int = 1
    sources: list[str] = []  # what it was prepared from, as absolute paths
    has_checksums: bool = False
    remarks: list[str] = []  # the stored name of its notes
    not_trained: dict[str, Any] = {}

    def require_sources(self, sources: list[str], place: str) -> None:
        """A store may be all that is left of its data, so only the same files may replace it."""
        if self.sources != sources:
            origin = ", ".join(self.sources) or "files that it does not name"
            raise InputError(f"{place} is a store of {origin}. Choose another --out, or delete that store first.")


def is_store(path: Path) -> bool:
    """Whether `path` is the folder of a token store."""
    return (path / MANIFEST).is_file()


def may_become_store(path: Path) -> bool:
    """Whether the folder is empty or holds a store, be it a damaged one."""
    return path.is_dir() and (is_store(path) or (path / "offsets.bin").is_file() or not any(path.iterdir()))


def fingerprint_of(folder: Path, tokenizer_fingerprint: str) -> str:
    """Covers the three arrays and the tokenizer."""
    return json_digest([tokenizer_fingerprint, *(file_digest(folder / name) for name in ARRAYS)])[:16]


class TokenStore:
    """Document i is `tokens[offsets[i] : offsets[i + 1]]`. Reading a damaged part raises `StoreDamaged`."""

    def __init__(self, path: Path, forget: Callable[[], None] | None = None) -> None:
        """For a store in the cache, `forget` makes sure that it is built again once it is found damaged."""
        self.path = path
        self._forget = forget
        self.manifest = self._read_manifest()
        self.kind = self.manifest.kind
        self.fingerprint = self.manifest.fingerprint
        self.warnings = list(self.manifest.notes)
        self.notes = list(self.manifest.remarks)
        self.not_trained = dict(self.manifest.not_trained)

        has_masks = KINDS[self.kind].uses_chat_template
        arrays = [
            self._map("tokens.bin", self.manifest.dtype, self.manifest.tokens),
            self._map("offsets.bin", "<i8", self.manifest.documents + 1),
            self._map("masks.bin", "bool", self.manifest.tokens if has_masks else 0),
        ]
        self.tokens, self.offsets, self.masks = self._checked(arrays)
        if not has_masks:  # every token is a target
            self.masks = CheckedArray(np.broadcast_to(True, len(self.tokens)), None, print)
        self._is_whole = False
        if sum(array.nbytes for array in arrays) <= CHECKED_AT_ONCE_BYTES:
            self.check_all()
        elif not self.manifest.has_checksums:
            self.notes.append(
                f"this store has no checksums for its parts; `minimind-ds prepare {path}` checks it whole"
            )

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def examples(self) -> int:
        """How many it holds. A pair is two documents."""
        return len(self) // KINDS[self.kind].documents_each

    def span_of(self, example: int) -> slice:
        """Returns where the example's tokens lie."""
        each = KINDS[self.kind].documents_each
        return slice(int(self.offsets[example * each]), int(self.offsets[(example + 1) * each]))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The one that the store was made with."""
        tokenizer = load_tokenizer(self.path)
        if tokenizer.fingerprint != self.manifest.tokenizer_fingerprint:
            self._damaged("tokenizer.json", "is not the tokenizer that the store was made with")
        return tokenizer

    def require_sound_reader(self) -> None:
        """A new run calls this. The store's files are whole, but what they teach may not be."""
        if self.manifest.reader_version == 1 and KINDS[self.kind].uses_chat_template:
            raise InputError(
                f"{self.path} was prepared by the first release, which kept replies that were marked as bad and left "
                "out some fields. Prepare it again from its files."
            )

    def check_all(self) -> None:
        """Read all of it, and raise if any part is damaged."""
        if self._is_whole:
            return
        if self.manifest.has_checksums:
            for array in (self.tokens, self.offsets, self.masks):
                array.check_all()
        elif fingerprint_of(self.path, self.manifest.tokenizer_fingerprint) != self.fingerprint:
            self._damaged("", "is damaged: its arrays no longer have its fingerprint")
        self._is_whole = True

    def check_examples(self, examples: NDArray[np.int64]) -> None:
        """Raise if the tokens of any of them are damaged."""
        for example in examples.tolist():
            self.tokens[self.span_of(example)]

    def _read_manifest(self) -> Manifest:
        saved = read_json(self.path / MANIFEST)
        if "format_version" in saved:
            require_format(saved, FORMAT_VERSION, self.path / MANIFEST)
        try:
            return Manifest.model_validate(saved)
        except ValidationError as invalid:
            self._damaged(MANIFEST, f"is damaged: {invalid.errors()[0]['loc'][0]} is missing or wrong")

    def _map(self, name: str, dtype: str, count: int) -> NDArray[Any]:
        file = self.path / name
        if count == 0:
            return np.zeros(0, dtype)
        if not file.is_file() or file.stat().st_size != count * np.dtype(dtype).itemsize:
            self._damaged(name, "is missing or cut off")
        return np.asarray(np.memmap(file, dtype, mode="r"))

    def _checked(self, arrays: list[NDArray[Any]]) -> list[CheckedArray]:
        checksums: list[Any] = [None] * len(arrays)
        if self.manifest.has_checksums:
            ends = np.cumsum([block_count(array.nbytes) for array in arrays])
            checksums = np.split(self._map(CHECKSUMS, CHECKSUM_TYPE, int(ends[-1])), ends[:-1])
        parts = zip(ARRAYS, arrays, checksums, strict=True)
        return [CheckedArray(array, own, partial(self._fails_checksum, name)) for name, array, own in parts]

    def _fails_checksum(self, name: str, byte: int) -> NoReturn:
        self._damaged(name, f"is damaged: it fails its checksum near byte {byte:,}")

    def _damaged(self, name: str, problem: str) -> NoReturn:
        remedy = "Copy the store again, or delete it and prepare it anew."
        if self._forget:
            self._forget()
            remedy = "The same command builds the store again."
        raise StoreDamaged(f"{self.path / name} {problem}.", remedy)
