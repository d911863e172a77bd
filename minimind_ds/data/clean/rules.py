"""A few plain rules for junk, and for lines that recur across many documents, such as menus and cookie notices.

They count words and not punctuation or line lengths, so code, tables and poems pass.
"""

from __future__ import annotations

import hashlib
import re
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np

from minimind_ds.data.clean.words import WORD, Hashes, hashed, runs_of

MOJIBAKE, REPETITION, NO_TEXT = "mojibake", "repetition", "hardly any text"
MIN_WORDS = 3
MAX_CHARACTERS_A_WORD = 30  # more is mere symbols
MIN_WORDS_TO_REPEAT, MIN_KEYWORDS = 20, 50
MIN_CHARACTERS_TO_COMPRESS, MIN_COMPRESSED_SHARE = 1000, 0.025
MIN_NEW_RUNS = 0.25  # the share of a text's runs of three words that must be new
RULING = re.compile(r"\s+|([^\w\s])\1{2,}")  # white space, and the lines that tables are drawn with
BLOB = re.compile(r"[\w+/=-]{60,}", re.ASCII)  # such as base64
SYMBOL = re.compile(r"\d+[a-z]{0,2}|[a-z]{1,2}|true|false|[零一二三四五六七八九十百千万得]")


def is_repetitive(text: str, words: list[str], hashes: Hashes) -> bool:
    """One phrase or character over and over, or a few keywords in any order."""
    if len(text) >= MIN_CHARACTERS_TO_COMPRESS:
        encoded = text.encode(errors="replace")
        if len(zlib.compress(encoded, 1)) < MIN_COMPRESSED_SHARE * len(encoded):
            return True
    if not _repeats(words, hashes):
        return False
    # Tables and formulas repeat their numbers and letters, so there only the other words count.
    spoken = [word for word in words if not SYMBOL.fullmatch(word)]
    return 2 * len(spoken) > len(words) or _repeats(spoken, hashed(spoken))


def _repeats(words: list[str], hashes: Hashes) -> bool:
    count, distinct = len(words), len(set(words))
    if count >= MIN_KEYWORDS and distinct < 1.5 * min(count, 400) ** 0.5:
        return True
    if count < MIN_WORDS_TO_REPEAT or distinct > MIN_NEW_RUNS * count:
        return False
    return len(np.unique(runs_of(hashes, 3))) < MIN_NEW_RUNS * count


def has_hardly_any_text(text: str, words: list[str]) -> bool:
    """This is only for a document of text. A chat's turn may be as short as it likes."""
    if len(words) < MIN_WORDS:
        return True
    if len(text) <= MAX_CHARACTERS_A_WORD / 2 * len(words):
        return False
    is_blob = sum(map(len, BLOB.findall(text))) > 0.9 * len(text)
    return is_blob or len(RULING.sub("", text)) > MAX_CHARACTERS_A_WORD * len(words)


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
    """Returns the hash of each distinct line."""
    return np.frombuffer(b"".join({hash_of(line) for line in text.split("\n") if _could_recur(line)}), np.uint64)


def recurring(read: Callable[[], Iterable[Hashes]], documents: int) -> dict[bytes, int]:
    """Returns the hashes and the counts of the lines that recur.

    One pass counts in a table of fixed size, and a second what stands out there.
    """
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
