"""The templates of --text-template and its kin: text with a record's fields in braces."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache
from string import Formatter

# A shell leaves these as two characters.
ESCAPES = {"\\n": "\n", "\\t": "\t", "\\\\": "\\"}


@cache
def _parts(template: str) -> list[tuple[str, str | None]]:
    """Each stretch of plain text, with the field that follows it."""
    unescaped = re.sub(r"\\[nt\\]", lambda found: ESCAPES[found[0]], template)
    parts = []
    for text, field, format_spec, conversion in Formatter().parse(unescaped):
        if field == "" or format_spec or conversion:
            raise ValueError("braces must hold only a field's name; write {{ and }} for the braces themselves")
        parts.append((text, field))
    return parts


def field_names(template: str) -> list[str]:
    """The fields that `template` names. Raises ValueError if it is malformed."""
    return [field for _, field in _parts(template) if field]


def fill(template: str, value_of: Callable[[str], str]) -> str:
    """The template with its fields' values; empty if they all are."""
    values = {field: value_of(field) for field in field_names(template)}
    if not any(values.values()):
        return ""
    return "".join(text + (values[field] if field else "") for text, field in _parts(template))
