"""A workbook's numbers and dates as the text that Excel shows for them."""

from __future__ import annotations

import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Decimal, localcontext
from typing import Any

# Excel shows these in the order of the reader's country, which a file does not record.
LOCAL_DATES = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}
LITERAL = r'"[^"]*"|\\.|[_*].|\[[^\]]*\]'
NUMBER_PARTS = re.compile(rf"{LITERAL}|General|(?=\.?[#0?])[#0?,]*(?:\.[#0?]*)?(?:E[-+]0+)?|.", re.IGNORECASE)
DATE_PARTS = re.compile(rf"{LITERAL}|AM/PM|y+|m+|d+|h+|s+|\.0+|.", re.IGNORECASE)


class Cell(str):
    """The text of a number or a date, which remembers what it was for a workbook of replies."""

    value: Any
    number_format: str


def shown(value: Any, number_format: str) -> str:
    """An empty cell gives an empty text."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bool):
        cell = Cell(str(value).upper())
    elif isinstance(value, timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        cell = Cell(f"{minutes // 60}:{minutes % 60:02}" + (f":{seconds:02}" if "s" in number_format else ""))
    elif isinstance(value, date | time):
        cell = Cell(_moment(value, LOCAL_DATES.get(number_format, number_format)))
    else:
        cell = Cell(_number(value, number_format))
    cell.value, cell.number_format = value, number_format
    return cell


def _literal(part: str) -> str:
    """What a part of a format shows that stands for no value. Colours and padding show nothing."""
    if currency := re.fullmatch(r"\[\$([^-\]]*).*", part):
        return currency[1]
    return part if len(part) == 1 else part[1:].removesuffix('"') if part[0] in '"\\' else ""


def _moment(value: date | time, number_format: str) -> str:
    moment = datetime.combine(date.min, value) if isinstance(value, time) else datetime.fromisoformat(value.isoformat())
    parts = DATE_PARTS.findall(number_format.partition(";")[0])
    codes = {place: part.lower() for place, part in enumerate(parts) if part[0].lower() in "ymdhs"}
    hour = (moment.hour + 11) % 12 + 1 if "AM/PM" in number_format.upper() else moment.hour
    names = {"mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A", "yy": "%y", "am/pm": "%p"}
    order = "".join(code[0] for code in codes.values())
    texts = [moment.strftime(names[part.lower()]) if part.lower() in names else _literal(part) for part in parts]
    texts = [
        f".{moment.microsecond:06}"[: len(part)] if part[:2] == ".0" else text
        for part, text in zip(parts, texts, strict=True)
    ]
    for rank, (place, code) in enumerate(codes.items()):
        # Beside hours or seconds, m stands for minutes.
        is_minute = order[max(0, rank - 1)] == "h" or order[rank + 1 : rank + 2] == "s"
        numbers = {"y": moment.year, "m": moment.minute if is_minute else moment.month, "d": moment.day, "h": hour}
        if code not in names:
            texts[place] = str(numbers.get(code[0], moment.second)).zfill(min(2, len(code)))
    return "".join(texts).strip()


def _number(value: float, number_format: str) -> str:
    number = Decimal(f"{value:.15g}")  # Excel keeps 15 digits, so 0.1 + 0.2 is 0.3
    sections = number_format.split(";")
    has_own_sign = number < 0 and len(sections) > 1
    parts = NUMBER_PARTS.findall(sections[has_own_sign])
    places = [place for place, part in enumerate(parts) if re.match(r"\.?[#0?]", part)]
    texts = [_literal(part) for part in parts]
    # A comma after the digits divides by a thousand, which loses most of the number.
    is_scaled = "," in parts or any(parts[place].endswith(",") for place in places)
    if not places or is_scaled or "/" in parts or re.search(r"\[[<>=]", number_format):
        return str(value) if isinstance(value, int) else f"{number:f}"  # general, or a format that we do not imitate
    digits = _digits(abs(number) * 100 ** parts.count("%"), "".join(parts[place] for place in places))
    for place in reversed(places[1:]):  # such as 000-0000, which is filled from the right
        digits, texts[place] = digits[: -len(parts[place])], digits[-len(parts[place]) :]
    texts[places[0]] = digits
    return ("-" if number < 0 and not has_own_sign else "") + "".join(texts).strip()


def _digits(number: Decimal, pattern: str) -> str:
    mantissa, is_scientific, _ = pattern.upper().partition("E")
    whole, _, decimals = mantissa.partition(".")
    if is_scientific:
        return f"{float(number):.{len(decimals)}E}"
    with localcontext() as context:
        context.rounding = ROUND_HALF_UP
        before, _, after = f"{number:{',' * (',' in whole)}.{len(decimals)}f}".partition(".")
    after = after.rstrip("0").ljust(decimals.count("0"), "0")
    return ("" if before == "0" and after else before).zfill(whole.count("0")) + (f".{after}" if after else "")
