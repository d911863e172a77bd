"""A few plain rules for junk. They count words and not punctuation or line lengths, so code, tables and poems pass."""

from __future__ import annotations

import re

import numpy as np

from minimind_ds.data.clean.words import Hashes, hashed, runs_of

MOJIBAKE, REPETITION, NO_TEXT = "mojibake", "repetition", "hardly any text"
MIN_WORDS = 3
MAX_CHARACTERS_A_WORD = 30  # more is a blob, such as base64, or mere symbols
MIN_WORDS_TO_REPEAT = 20
MIN_NEW_RUNS = 0.25  # the share of a text's runs of three words that must be new
MAX_LOST_SHARE = 0.02  # of the characters
NOT_ASCII = re.compile(r"[^\x00-\x7f]+")
LOST = re.compile("\ufffd|锟斤拷|烫烫烫|\0")
RULING = re.compile(r"\s+|([^\w\s])\1{2,}")  # white space, and the lines that tables are drawn with
CHINESE = re.compile(r"[\u3000-\u9fff\uff00-\uffef]")
# Windows reads the five bytes that its code page lacks as Latin-1 does.
FROM_WINDOWS = {ord(bytes([byte]).decode("cp1252", "ignore") or chr(byte)): byte for byte in range(0x80, 0xA0)}


def is_mojibake(text: str) -> bool:
    """Whether characters were lost, or UTF-8 was once read as Latin-1 or GBK. Then undoing that gives valid text."""
    if text.isascii() and "\0" not in text:
        return False
    lost = LOST.findall(text)
    if len(lost) > 1 and sum(map(len, lost)) > MAX_LOST_SHARE * len(text):
        return True
    sample = " ".join(NOT_ASCII.findall(text[:20_000])).replace("\ufffd", "")[:400]
    size = len(sample) - sample.count(" ")
    as_latin = sample.translate(FROM_WINDOWS).encode("latin-1", "replace").decode(errors="ignore")
    if size >= 4 and len("".join(NOT_ASCII.findall(as_latin)).encode()) > 0.7 * size:
        return True
    as_gbk = sample.encode("gb18030", "replace").decode(errors="ignore")
    return size >= 12 and 3 * len(CHINESE.findall(as_gbk)) > 0.5 * 2 * size


def is_repetitive(words: list[str], hashes: Hashes) -> bool:
    """One phrase over and over, or a few keywords in any order. A table may repeat its numbers."""
    if len(words) < MIN_WORDS_TO_REPEAT:
        return False
    distinct = len(set(words))
    has_few_words = distinct < 1.5 * min(len(words), 400) ** 0.5
    runs = runs_of(hashes, 3)
    if not has_few_words and (distinct > MIN_NEW_RUNS * len(words) or len(np.unique(runs)) > MIN_NEW_RUNS * len(runs)):
        return False
    spoken = [word for word in words if not word.isdigit()]
    if 2 * len(spoken) < len(words):
        return len(spoken) >= MIN_WORDS_TO_REPEAT and is_repetitive(spoken, hashed(spoken))
    return True


def has_hardly_any_text(text: str, words: list[str]) -> bool:
    """For a document of text. A chat's turn may be as short as it likes."""
    if len(words) < MIN_WORDS:
        return True
    return len(text) > MAX_CHARACTERS_A_WORD * len(words) < len(RULING.sub("", text))
