"""Find damage in a store's arrays, by a CRC-32 for each page, without reading more than is used."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minimind_ds.config.batch import ceil_div

BLOCK_BYTES = 4096  # one page, so that checking a value reads nothing more from the disk
CHECKSUM_TYPE = "<u4"


def block_count(size: int) -> int:
    return ceil_div(size, BLOCK_BYTES)


def _checksums(data: memoryview, blocks: Iterable[int]) -> list[int]:
    return [zlib.crc32(data[block * BLOCK_BYTES : (block + 1) * BLOCK_BYTES]) for block in blocks]


def file_checksums(path: Path) -> bytes:
    """Returns the checksums of all blocks of a file."""
    checksums = bytearray()
    with path.open("rb") as file:
        while data := file.read(BLOCK_BYTES * 1024):
            blocks = range(block_count(len(data)))
            checksums += np.array(_checksums(memoryview(data), blocks), CHECKSUM_TYPE).tobytes()
    return bytes(checksums)


class CheckedArray:
    """A read-only array that checks each block the first time that it is read."""

    def __init__(self, values: NDArray[Any], checksums: NDArray[Any] | None, on_damage: Callable[[int], None]) -> None:
        """With no `checksums` nothing is checked. `on_damage` gets the place in bytes, and raises."""
        self._values = values
        self._checksums = checksums
        self._on_damage = on_damage
        self._checked = np.zeros(0 if checksums is None else len(checksums), np.bool_)
        self._values_a_block = BLOCK_BYTES // values.itemsize

    @property
    def unchecked(self) -> NDArray[Any]:
        """This is for a search that damage cannot make wrong."""
        return self._values

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, index: Any) -> Any:
        """It is indexed by a number, an array of numbers or a slice, none of them negative."""
        if self._checksums is not None:
            if isinstance(index, slice):
                start, stop, _ = index.indices(len(self))
                self._check(np.arange(start // self._values_a_block, ceil_div(stop, self._values_a_block)))
            else:
                self._check(np.unique(np.asarray(index) // self._values_a_block))
        return self._values[index]

    def last_at_or_below(self, wanted: NDArray[np.int64]) -> NDArray[np.int64]:
        """Returns the index of the last value that is not above each of `wanted`. The array must be rising."""
        found = np.searchsorted(self._values, wanted, side="right") - 1
        # The search may have read damaged values. It is right if the two that it ended between are whole.
        self[np.clip(np.concatenate([found, found + 1]), 0, len(self) - 1)]
        return found

    def check_all(self) -> None:
        """Afterwards reading costs nothing extra."""
        if self._checksums is not None:
            for first in range(0, len(self._checked), 1 << 16):
                self._check(np.arange(first, min(len(self._checked), first + (1 << 16))))
            self._checksums = None

    def _check(self, blocks: NDArray[np.int64]) -> None:
        blocks = blocks[~self._checked[blocks]]
        checksums = self._checksums
        if len(blocks) and checksums is not None:
            wrong = checksums[blocks] != _checksums(self._values.view(np.uint8).data, blocks.tolist())
            if wrong.any():
                self._on_damage(int(blocks[wrong.argmax()]) * BLOCK_BYTES)
            self._checked[blocks] = True
