"""Which documents are copies of earlier ones. Signatures stay on disk, so memory holds a few numbers a document."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from minimind_ds.data.clean.features import BAND_WIDTH, BANDS, PART_OF_LANE
from minimind_ds.data.clean.words import Hashes

# The share of their runs of three words that near copies have in common. One word in 20 changed leaves 0.75.
MIN_SIMILARITY = 0.65
NONE = -1
Numbers = NDArray[np.int64]


def first_with_same_key(keys: Hashes, documents: Numbers) -> tuple[Numbers, Numbers]:
    """Those of `documents` whose key an earlier one has, and for each the first that has it."""
    order = keys.argsort(kind="stable")
    keys = keys[order]
    repeats = np.flatnonzero(keys[1:] == keys[:-1]) + 1
    return documents[order[repeats]], documents[order[keys.searchsorted(keys[repeats])]]


class Signatures:
    """A file for each band."""

    def __init__(self, folder: Path) -> None:
        self._paths = [folder / f"band-{band}" for band in range(BANDS)]

    def append(self, bands: Hashes) -> None:
        for path, values in zip(self._paths, bands.T, strict=True):
            with path.open("ab") as file:
                file.write(values.tobytes())

    def near_copies(self, documents: Numbers, parts: NDArray[np.uint8]) -> tuple[Numbers, Numbers]:
        """Those of `documents` that are much like an earlier one, and for each such an earlier one.

        Only documents that share a whole band are compared (locality-sensitive hashing).
        """
        original = np.full(len(parts), NONE)
        waiting: list[Numbers] = []  # pairs to compare, each as one number
        for path in self._paths:
            later, first = first_with_same_key(np.fromfile(path, np.uint64)[documents], documents)
            waiting.append((later * len(parts) + first)[original[later] == NONE])
            if sum(map(len, waiting)) > len(parts) // 2 or path is self._paths[-1]:
                later, first = np.divmod(np.unique(np.concatenate(waiting)), len(parts))
                are_alike, waiting = self._are_alike(later, first, parts), []
                copies, earliest = np.unique(later[are_alike], return_index=True)
                original[copies] = first[are_alike][earliest]
        copies = np.flatnonzero(original != NONE)
        return copies, original[copies]

    def _are_alike(self, later: Numbers, first: Numbers, parts: NDArray[np.uint8]) -> NDArray[np.bool_]:
        agreeing = np.zeros((len(later), BAND_WIDTH), np.uint8)
        for path in self._paths if len(later) else []:
            values = np.fromfile(path, np.uint64)
            agreeing += (values[later].view(np.uint16) == values[first].view(np.uint16)).reshape(-1, BAND_WIDTH)
        are_alike = parts[later] == parts[first]
        for count, part_of_lane in PART_OF_LANE.items():
            for part in range(count):
                lanes = np.array(part_of_lane) == part
                is_enough = agreeing[:, lanes].sum(1, dtype=np.uint8) >= MIN_SIMILARITY * BANDS * lanes.sum()
                are_alike &= is_enough | (parts[later] != count)
        return are_alike
