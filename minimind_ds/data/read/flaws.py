"""Records that can be read, but would teach the wrong thing."""

from __future__ import annotations

import re
from collections.abc import Sequence

from minimind_ds.data.read.documents import Conversation, Document, texts_of

# Lost bytes, and UTF-8 that was once read as GBK or as Latin-1.
GARBLED = re.compile(
    "\ufffd{2}|锟斤拷|烫烫烫|鐨[勬勫勭勪]|锛[屾屼屽岃]|銆[傘傛傚]|浣犲|鎴戜|â€[™œ“”]|(?:[ä-é][\x80-\xbf€-™Œ-ž]{2}){2}|Ã[©¨¤¶¼]|\0"
)
FORMATTED = re.compile(
    r"\s*(<s>|<bos>|<\|begin_of_text\|>)?\s*(\[INST\]|<start_of_turn>|<\|(im_start|start_header_id|system|user)\|>)"
)
PLACEHOLDER = re.compile(r"\s*((?i:placeholder)|占位符?|#(N/A|REF!|VALUE!|DIV/0!|NAME\?))\s*")
UNWRITTEN = ("TODO", "TBD", "待补充")  # in a column that a template names, these may be labels
UNFILLED = re.compile(r"\{\{\s*\w+\s*\}\}")
ABOUT_TEMPLATES = re.compile(r"[`<]|\{%|template|模板", re.IGNORECASE)  # in code, such braces are meant


def is_garbled(texts: Sequence[str]) -> bool:
    """Whether any was once decoded with the wrong encoding."""
    texts = [text.rstrip("\0") for text in texts]  # databases pad a field with those
    return any("\0" in text if text.isascii() else GARBLED.search(text) for text in texts)


def flaw_of(document: Document, has_template: bool) -> str | None:
    """A key of the tally's counters, or None for a sound document."""
    texts = texts_of(document)
    if is_garbled(texts):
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
