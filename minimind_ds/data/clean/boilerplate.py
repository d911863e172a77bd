"""Lines that recur across many documents, such as menus and cookie notices."""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np

from minimind_ds.data.clean.words import WORD, Hashes

MIN_DOCUMENTS, MIN_SHARE = 10, 0.005  # a line must be in this many of the kept documents, and in this share of them
MIN_LINE_CHARACTERS, MAX_LINE_CHARACTERS = 8, 500
CODE = re.compile(r"(import|from|def|class|if|for|while|return|package|using|#include|#define)\b|.*[;{}]\s*$")
SLOTS = 1 << 24


def _could_recur(line: str) -> bool:
    """Statements, indented lines, lone words and names recur in all code, tables and poems."""
    if not MIN_LINE_CHARACTERS <= len(line) <= MAX_LINE_CHARACTERS or line[0].isspace() or CODE.match(line):
        return False
    first = WORD.search(line)
    return first is not None and WORD.search(line, first.end()) is not None


def hash_of(line: str) -> bytes:
    """Of 64 bits, so that no innocent line is ever taken for another."""
    return hashlib.blake2b(line.rstrip().encode(), digest_size=8).digest()


def line_hashes(text: str) -> Hashes:
    """Each once."""
    return np.frombuffer(b"".join({hash_of(line) for line in text.split("\n") if _could_recur(line)}), np.uint64)


def recurring(read: Callable[[], Iterable[Hashes]], documents: int) -> dict[bytes, int]:
    """Their hashes and counts. One pass counts in a table of fixed size, and a second what stands out there."""
    least = max(MIN_DOCUMENTS, MIN_SHARE * documents)
    table = np.zeros(SLOTS, np.uint32)
    for hashes in read():
        slots, counts = np.unique(hashes % SLOTS, return_counts=True)
        table[slots] += counts.astype(np.uint32)
    exact: Counter[bytes] = Counter()
    for hashes in read():
        values, counts = np.unique(hashes[table[hashes % SLOTS] >= least], return_counts=True)
        exact.update(dict(zip(map(np.uint64.tobytes, values), counts.tolist(), strict=True)))
    return {line: count for line, count in exact.items() if count >= least}


def without_lines(record: Any, text: str, lines: Collection[bytes]) -> Any:
    """The record, with those lines taken out of the fields that its `text` came from."""
    if isinstance(record, dict):
        return {name: without_lines(value, text, lines) for name, value in record.items()}
    if isinstance(record, list):
        return [without_lines(value, text, lines) for value in record]
    if not isinstance(record, str) or record.replace("\r\n", "\n") not in text:
        return record
    kept = [line for line in record.split("\n") if hash_of(line) not in lines]
    return record if len(kept) == record.count("\n") + 1 else "\n".join(kept).strip("\r\n")
