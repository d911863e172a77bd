"""Where documents end in plain text.

The first of these rules that applies decides: the file's own separators; the whole file, for Markdown and source code;
paragraphs, where empty lines group the lines; and else lines.
"""

from __future__ import annotations

import re
from itertools import pairwise
from typing import Literal

Split = Literal["line", "paragraph", "file"]

END_OF_TEXT = "<|endoftext|>"
# Upstream's pretraining rows and GPT-2's: several documents, each between these markers.
MARKERS = (("<|im_start|>", "<|im_end|>"), ("<s>", "</s>"), ("<|startoftext|>", END_OF_TEXT))
MARKER_LINE = re.compile(r"^[ \t]*<\|endoftext\|>[ \t]*$", re.MULTILINE)
# A marker that has a space or a quote on both sides is only spoken of.
_BESIDE_A_MENTION = r"""[ "'`“”‘’「」(),]"""
ANY_MARKER = re.compile(
    rf"(?<!{_BESIDE_A_MENTION})<\|(?:end|start)oftext\|>|<\|(?:end|start)oftext\|>(?!{_BESIDE_A_MENTION}+\S|\.)"
)
WIKI_TAG = re.compile(r"^<doc id=.*>$|^</doc>$", re.MULTILINE)  # around each of WikiExtractor's articles

WHOLE_FILE_SUFFIXES = {
    *(".md", ".markdown", ".mdx", ".rst", ".adoc", ".org", ".tex", ".yaml", ".yml", ".toml", ".ini", ".css", ".scss"),
    *(".py", ".pyi", ".js", ".jsx", ".mjs", ".ts", ".tsx", ".vue", ".rb", ".php", ".lua", ".r", ".jl", ".m", ".sql"),
    *(".c", ".h", ".cc", ".cpp", ".cxx", ".hpp", ".cu", ".cuh", ".cs", ".java", ".kt", ".scala", ".go", ".rs"),
    *(".swift", ".hs", ".ex", ".exs", ".erl", ".clj", ".dart", ".zig", ".asm", ".proto", ".cmake"),
    *(".sh", ".bash", ".zsh", ".ps1", ".bat"),
}
MAX_LINES_A_PARAGRAPH = 100  # on average. Empty lines that are rarer than that are strays, and group nothing
SENTENCE_END = re.compile(r"[.!?:;。！？：；…][\"'”’)）」』]*$")
MAX_WRAP_WIDTH = 120
MIN_WRAPPED_SHARE = 0.65


def separator_in(text: str, suffix: str) -> re.Pattern[str] | None:
    """What a file that begins with `text` puts between its documents, if anything."""
    if WIKI_TAG.match(text.lstrip()):
        return WIKI_TAG
    marker = MARKER_LINE if suffix in WHOLE_FILE_SUFFIXES else ANY_MARKER  # code and manuals spell markers out
    return marker if "oftext|>" in text and marker.search(text) else None


def automatic_split(text: str, suffix: str) -> Split:
    """What one document is in a file that begins with `text`, and has no separators."""
    if suffix in WHOLE_FILE_SUFFIXES:
        return "file"
    breaks = len(re.findall(r"\n(?:[ \t]*\n)+", text.strip()))
    are_grouped = breaks and text.count("\n") <= MAX_LINES_A_PARAGRAPH * (breaks + 1)
    return "paragraph" if are_grouped or looks_wrapped(text) else "line"


def split_at_markers(text: str) -> list[str] | None:
    """The documents of a marked row, or None when markers do not frame the text and so are part of it."""
    row = text.strip()
    for opener, closer in MARKERS:
        # </s> alone is also an HTML tag, so it counts only with its opener.
        is_framed = row.endswith(closer) and (row.startswith(opener) or closer != "</s>")
        if is_framed or (closer == END_OF_TEXT and closer in row and MARKER_LINE.search(row)):
            parts = (part.strip().removeprefix(opener).strip() for part in row.split(closer))
            return [part for part in parts if part]
    return None


def looks_wrapped(text: str) -> bool:
    """Whether most lines reach a common margin in mid-sentence, as those of a book do."""
    lines = [line.rstrip() for line in text.split("\n")]
    widths = sorted(len(line) for line in lines if line)
    if not widths or not any(map(SENTENCE_END.search, lines)):
        return False
    margin = widths[len(widths) * 9 // 10]
    wrapped = sum(
        len(line) >= 0.8 * margin and bool(following) and not SENTENCE_END.search(line)
        for line, following in pairwise(lines)
    )
    return margin <= MAX_WRAP_WIDTH and wrapped >= MIN_WRAPPED_SHARE * len(widths)


def has_paragraphs(text: str) -> bool:
    """Whether an empty line stands between any others."""
    return bool(re.search(r"\n[ \t]*\n", text.strip()))
