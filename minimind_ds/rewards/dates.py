"""Dates in the spellings that leave no doubt about the day and the month."""

from __future__ import annotations

import re
from contextlib import suppress
from datetime import date
from typing import NamedTuple

MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_MONTH = rf"(?P<month>{'|'.join(MONTHS)})(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\.?"
SPELLINGS = [
    re.compile(rf"(?<![\d./-]){spelling}(?![./-]?\d)", re.IGNORECASE)
    for spelling in (
        r"(?P<year>\d{4})([-/])(?P<month>\d\d?)\2(?P<day>\d\d?)",
        r"(?P<year>\d{4}) ?年 ?(?P<month>\d\d?) ?月 ?(?P<day>\d\d?) ?[日号]",
        rf"(?:the )?{_DAY} (?:of )?{_MONTH},? (?P<year>\d{{4}})",
        rf"\b{_MONTH} {_DAY},? (?P<year>\d{{4}})",
    )
]


class Date(NamedTuple):
    """One date in a text."""

    start: int
    end: int
    value: date


def dates_in(text: str) -> list[Date]:
    """Returns them in order."""
    dates = []
    for found in (found for spelling in SPELLINGS for found in spelling.finditer(text)):
        month = int(found["month"]) if found["month"].isdecimal() else MONTHS.index(found["month"].casefold()) + 1
        with suppress(ValueError):  # such as 30 February
            dates.append(Date(*found.span(), date(int(found["year"]), month, int(found["day"]))))
    return sorted(dates)
