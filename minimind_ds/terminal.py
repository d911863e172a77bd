"""Users' text on its way to a terminal."""

from __future__ import annotations

import re

# All control characters but the tab and the newline, and those that reverse the direction of text.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """With control characters spelt out, so that escape codes in the data cannot act on the terminal."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
