"""Records that can be read, but would teach the wrong thing."""

from __future__ import annotations

import re

from minimind_ds.data.read.documents import Conversation, Document, texts_of

# Lost bytes, and UTF-8 that was once read as GBK or as Latin-1. Every alternative begins with one plain character,
# since only then does `re` skip quickly through the text between them.
TWO_MORE_BYTES = "[\x80-\xbf€-™Œ-ž]{2}"
CHINESE_AS_LATIN = "|".join(f"{first}{TWO_MORE_BYTES}[ä-é]{TWO_MORE_BYTES}" for first in "äåæçèé")
GARBLED_MARK = re.compile(
    f"\ufffd\ufffd|锟斤拷|烫烫烫|鐨[勬勫勭勪]|锛[屾屼屽岃]|銆[傘傛傚]|浣犲|鎴戜|â€[™œ“”]|{CHINESE_AS_LATIN}|Ã[©¨¤¶¼]|\0"
)
LOST = re.compile("\ufffd|锟斤拷|烫烫烫|\0")
MAX_MARKED_SHARE = 0.02  # of a text's characters. A long text is worth keeping in spite of a few
NOT_ASCII = re.compile(r"[^\x00-\x7f]+")
CHINESE = re.compile(r"[\u3000-\u9fff\uff00-\uffef]")
SAMPLED_CHARACTERS = 400
# Windows reads the five bytes that its code page lacks as Latin-1 does.
FROM_WINDOWS = {ord(bytes([byte]).decode("cp1252", "ignore") or chr(byte)): byte for byte in range(0x80, 0xA0)}
FORMATTED = re.compile(
    r"\s*(<s>|<bos>|<\|begin_of_text\|>)?\s*(\[INST\]|<start_of_turn>|<\|(im_start|start_header_id|system|user)\|>)"
)
PLACEHOLDER = re.compile(r"\s*((?i:placeholder)|占位符?|#(N/A|REF!|VALUE!|DIV/0!|NAME\?))\s*")
UNWRITTEN = ("TODO", "TBD", "待补充")  # in a column that a template names, these may be labels
UNFILLED = re.compile(r"\{\{\s*\w+\s*\}\}")
ABOUT_TEMPLATES = re.compile(r"[`<]|\{%|template|模板", re.IGNORECASE)  # in code, such braces are meant


def is_garbled(text: str) -> bool:
    """Whether much of the text was lost, or was once read in the wrong encoding. `clean` and `train` both ask here."""
    text = text.rstrip("\0")  # databases pad a field with those
    if text.isascii() and "\0" not in text:
        return False
    lost = LOST.findall(text)
    marked = max(sum(map(len, GARBLED_MARK.findall(text))), sum(map(len, lost)) if len(lost) > 1 else 0)
    return marked > MAX_MARKED_SHARE * len(text) or _can_be_undone(text)


def _can_be_undone(text: str) -> bool:
    """Whether the characters beyond ASCII, turned back into bytes, are valid text in another encoding."""
    sample = " ".join(NOT_ASCII.findall(text[:20_000])).replace("\ufffd", "")[:SAMPLED_CHARACTERS]
    size = len(sample) - sample.count(" ")
    as_latin = sample.translate(FROM_WINDOWS).encode("latin-1", "replace").decode(errors="ignore")
    if size >= 4 and len("".join(NOT_ASCII.findall(as_latin)).encode()) > 0.7 * size:
        return True
    as_chinese = sample.encode("latin-1", "replace").decode("gb2312", "ignore")  # GBK that was read as Latin-1
    if size >= 12 and size > 4 * sample.count(" ") and 2 * len(CHINESE.findall(as_chinese)) > 0.9 * size:
        return True
    as_gbk = sample.encode("gb18030", "replace").decode(errors="ignore")
    return size >= 12 and 3 * len(CHINESE.findall(as_gbk)) > size


def flaw_of(document: Document, has_template: bool) -> str | None:
    """A key of the tally's counters, or None for a sound document."""
    texts = texts_of(document)
    if any(map(is_garbled, texts)):
        return "garbled"
    if not isinstance(document, str) and any(map(FORMATTED.match, texts)):
        return "formatted"
    if isinstance(document, Conversation):
        reply, others = texts[document.replies[-1]], "".join(texts[: document.replies[-1]])
        unfilled = [mark for mark in UNFILLED.findall(reply) if mark not in others]
        is_unwritten = reply.strip() in UNWRITTEN and not has_template
        if is_unwritten or PLACEHOLDER.fullmatch(reply) or (unfilled and not ABOUT_TEMPLATES.search(others + reply)):
            return "placeholder"
    return None
