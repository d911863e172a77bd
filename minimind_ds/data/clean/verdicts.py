"""Read the records once, on all cores, and decide which of them go."""

from __future__ import annotations

import multiprocessing
import os
import signal
from array import array
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from minimind_ds.data.clean import rules
from minimind_ds.data.clean.duplicates import NONE, Signatures, first_with_same_key
from minimind_ds.data.clean.features import Examiner, Features, Parts, parts_of
from minimind_ds.data.clean.records import Record, as_line
from minimind_ds.data.clean.words import Hashes
from minimind_ds.data.read.sources import DataFile
from minimind_ds.worker import end_with_parent

BAD, EMPTY, OVERLAP, EXACT, NEAR = "bad record", "nothing to train on", "test overlap", "exact copy", "near copy"
# A record's verdict is its reason's place here. Where several hold, it gets the earliest.
REASONS = (None, BAD, EMPTY, OVERLAP, rules.MOJIBAKE, rules.NO_TEXT, rules.REPETITION, EXACT, NEAR)
LOT_BYTES = 1 << 20
LINE = np.dtype([("hash", "<u8"), ("record", "<u4")])
LINES_AT_ONCE = 1 << 22

_examiner: Examiner  # in each worker


def _start_worker(examiner: Examiner) -> None:
    global _examiner
    _examiner = examiner
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the first process's to handle
    end_with_parent(lambda: os._exit(1))


def _features(documents: list[Parts]) -> Features:
    return _examiner.features(documents)


@dataclass
class Verdicts:
    """The records lie in `spool` meanwhile, as a line with the place and a line with the record."""

    folder: Path
    reasons: NDArray[np.uint8] = field(init=False)  # for each record, a place in REASONS
    causes: NDArray[np.int64] = field(init=False)  # the record that it copies, or the test item that it overlaps
    offsets: array[int] = field(default_factory=lambda: array("q", [0]))  # in the spool
    file_starts: dict[int, DataFile] = field(default_factory=dict)  # by each file's first record
    test_items: set[int] = field(default_factory=set)  # all that were found
    recurring_lines: dict[bytes, int] = field(default_factory=dict)

    @property
    def spool(self) -> Path:
        return self.folder / "spool"

    def decide(self, records: Iterable[Record], examiner: Examiner, workers: int) -> None:
        """The result does not depend on the number of `workers`."""
        signatures, reasons, causes, parts, exact = (
            Signatures(self.folder),
            array("B"),
            array("q"),
            array("B"),
            array("Q"),
        )
        with (self.folder / "lines").open("wb") as lines:
            for lot, features in _examined(self._spooled(records), examiner, workers):
                signatures.append(features.bands)
                exact.frombytes(features.exact.tobytes())
                parts.frombytes(features.parts.tobytes())
                table = np.zeros(sum(map(len, features.lines)), LINE)
                table["hash"] = np.concatenate(features.lines)
                table["record"] = np.arange(len(reasons), len(reasons) + len(lot)).repeat(
                    list(map(len, features.lines))
                )
                lines.write(table.tobytes())
                for unusable, items, rule in zip(lot, features.test_items, features.broken_rules, strict=True):
                    reasons.append(REASONS.index(unusable or (OVERLAP if items else rule)))
                    causes.append(items[0] if items else NONE)
                    self.test_items.update(items)
        self.reasons, self.causes = np.frombuffer(reasons, np.uint8), np.frombuffer(causes, np.int64)
        if not len(reasons):
            return
        left = np.flatnonzero(self.reasons == 0)
        self._remove(EXACT, *first_with_same_key(np.frombuffer(exact, np.uint64)[left], left))
        del exact, left
        self._remove(NEAR, *signatures.near_copies(np.flatnonzero(self.reasons == 0), np.frombuffer(parts, np.uint8)))
        self.recurring_lines = rules.recurring(self._kept_lines, int(np.count_nonzero(self.reasons == 0)))

    def _remove(self, reason: str, copies: NDArray[np.int64], originals: NDArray[np.int64]) -> None:
        self.reasons[copies], self.causes[copies] = REASONS.index(reason), originals

    def _spooled(self, records: Iterable[Record]) -> Iterator[tuple[list[str | None], list[Parts]]]:
        """Yields lots of records, each with why it is unusable, if it is, and its parts."""
        unusable: list[str | None] = []
        documents: list[Parts] = []
        lot_start, latest_file = 0, None
        with self.spool.open("wb") as spool:
            for record in records:
                if record.file is not latest_file:
                    self.file_starts[len(self.offsets) - 1] = latest_file = record.file
                self.offsets.append(self.offsets[-1] + spool.write(as_line([record.place]) + as_line(record.value)))
                unusable.append(BAD if record.is_bad else EMPTY if record.document is None else None)
                documents.append(parts_of(record.document or ""))
                if self.offsets[-1] - lot_start >= LOT_BYTES:
                    yield unusable, documents
                    unusable, documents, lot_start = [], [], self.offsets[-1]
        if documents:
            yield unusable, documents

    def _kept_lines(self) -> Iterator[Hashes]:
        with (self.folder / "lines").open("rb") as file:
            while len(table := np.fromfile(file, LINE, LINES_AT_ONCE)):
                yield table["hash"][self.reasons[table["record"]] == 0]


def _examined(
    lots: Iterable[tuple[list[str | None], list[Parts]]], examiner: Examiner, workers: int
) -> Iterator[tuple[list[str | None], Features]]:
    """Yields the results in order, and with only a few lots under way."""
    if workers == 1:
        yield from ((unusable, examiner.features(documents)) for unusable, documents in lots)
        return
    under_way: deque[tuple[list[str | None], Future[Features]]] = deque()
    os.environ["PYTHONSAFEPATH"] = "1"  # else a spawned process would import a stray module from the current folder
    # Spawned, since a fork would keep the lock on the output folder after a kill.
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker, (examiner,)) as pool:
        for unusable, documents in lots:
            under_way.append((unusable, pool.submit(_features, documents)))
            if len(under_way) > 2 * workers:
                unusable, features = under_way.popleft()
                yield unusable, features.result()
        yield from ((unusable, features.result()) for unusable, features in under_way)
