"""Where documents end in plain text: markers between them, and lines that were only wrapped."""

from __future__ import annotations

import re
from itertools import pairwise

END_OF_TEXT = "<|endoftext|>"
# Upstream's pretraining rows: several documents, each between these markers.
MARKERS = (("<|im_start|>", "<|im_end|>"), ("<s>", "</s>"))
SENTENCE_END = re.compile(r"[.!?:;。！？：；…][\"'”’)）」』]*$")
MAX_WRAP_WIDTH = 120


def split_at_markers(text: str) -> list[str] | None:
    """The documents of a marked row, or None when markers do not frame the text and so are part of it."""
    row = text.strip()
    for opener, closer in MARKERS:
        # </s> alone is also an HTML tag, so it counts only with its opener.
        if row.endswith(closer) and (row.startswith(opener) or closer == "<|im_end|>"):
            parts = (part.strip().removeprefix(opener).strip() for part in row.split(closer))
            return [part for part in parts if part]
    if END_OF_TEXT in row and (row.endswith(END_OF_TEXT) or has_marker_lines(row)):
        return [part.strip() for part in row.split(END_OF_TEXT) if part.strip()]
    return None


def has_marker_lines(text: str) -> bool:
    """Whether END_OF_TEXT stands on a line of its own, as it does between the TinyStories."""
    return any(line.strip() == END_OF_TEXT for line in text.split("\n"))


def looks_wrapped(text: str) -> bool:
    """Whether many lines reach a common margin in mid-sentence, as those of a book do."""
    lines = [line.rstrip() for line in text.split("\n")]
    widths = sorted(len(line) for line in lines if line)
    if not widths or not any(map(SENTENCE_END.search, lines)):
        return False
    margin = widths[len(widths) * 9 // 10]
    wrapped = sum(
        len(line) >= 0.8 * margin and bool(following) and not SENTENCE_END.search(line)
        for line, following in pairwise(lines)
    )
    # Where no empty line ends a paragraph, the lines may just be of like length. So that takes more of them.
    return margin <= MAX_WRAP_WIDTH and wrapped >= len(widths) * (0.25 if has_paragraphs(text) else 0.65)


def has_paragraphs(text: str) -> bool:
    """Whether an empty line stands between any others."""
    return bool(re.search(r"\n[ \t]*\n", text.strip()))
