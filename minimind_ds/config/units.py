"""Counts, durations and sizes as people type and read them."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PlainValidator,
    TypeAdapter,
    ValidationError,
)
from tyro.constructors import PrimitiveConstructorSpec

AUTO = "auto"
COUNT_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
SECOND_UNITS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
RATE_UNITS = {
    f"{prefix}{unit}": size / bits
    for prefix, size in (("k", 10**3), ("m", 10**6), ("g", 10**9))
    for unit, bits in (("bit", 8), ("bps", 8), ("b", 1))
}
SIZE_UNITS = {"": 1, "m": 10**6, "mb": 10**6, "g": 10**9, "gb": 10**9, "mib": 2**20, "gib": 2**30}


def _quantity(value: Any, units: Mapping[str, float], examples: str) -> Any:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(\d*\.?\d+(?:e\d{1,2})?)\s*([a-z%]*)", value.strip().lower().replace("_", ""))
    if not match or match[2] not in units:
        raise ValueError(f"cannot read {value!r}; write it like {examples}")
    return float(match[1]) * units[match[2]]


def parse_count(value: Any) -> Any:
    """Reads a number such as 500k or 1B."""
    count = _quantity(value, COUNT_UNITS, "16384, 500k, 20M or 1B")
    return round(count) if isinstance(value, str) else count


def _is_a_time(value: Any) -> bool:
    """Among steps, 2M is two million and 2m is two minutes."""
    return isinstance(value, str) and bool(re.search(r"[\d\s](m|(?i:s|min|h|d))\s*$|:", value))


def parse_steps(value: Any) -> Any:
    """A count, where a reader might think that a time would do."""
    if _is_a_time(value):
        raise ValueError("this is a number of steps, and no time. Write millions as 2M; --time-limit takes a time")
    return parse_count(value)


def parse_interval(value: Any) -> int | str:
    """A number of steps, or a time, which becomes text such as "120s"."""
    amount = parse_seconds(value) if _is_a_time(value) else parse_count(value)
    if not isinstance(amount, int | float) or not 0 < amount < math.inf or (amount % 1 and not _is_a_time(value)):
        raise ValueError("write a number of steps above 0, such as 500, or a time, such as 90s, 2m or 1h")
    return f"{amount:f}".rstrip("0").rstrip(".") + "s" if _is_a_time(value) else int(amount)


def parse_seconds(value: Any) -> Any:
    """Reads a time such as 45m or 01:30:00."""
    if isinstance(value, str) and (clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", value)):
        return sum(int(part or 0) * unit for part, unit in zip(clock.groups(), (86400, 3600, 60, 1), strict=True))
    return _quantity(value, SECOND_UNITS, "90s, 45m, 2h or 01:30:00")


def parse_memory(value: Any) -> Any:
    """Up to 1 is a share of the device; anything larger is bytes."""
    amount = _quantity(value, {**SIZE_UNITS, "%": 1}, "0.8, 80% or 6GB")
    if isinstance(value, str) and value.strip().endswith("%"):
        amount /= 100
    if isinstance(amount, int | float) and 1 < amount < 10**6:
        raise ValueError(f"{value!r} is neither a share up to 1 nor a size such as 6GB")
    return amount


def parse_size(value: Any) -> Any:
    """Reads a size such as 1.5GB."""
    return _quantity(value, SIZE_UNITS, "600MB or 1.5GB")


def parse_rate(value: Any) -> Any:
    """Reads a rate such as 1Gbit or 125MB/s, as bytes a second."""
    if isinstance(value, str) and not re.search("[a-z]", value, re.IGNORECASE):
        raise ValueError("give it a unit, as in 1Gbit")
    return _quantity(
        value.lower().removesuffix("/s") if isinstance(value, str) else value, RATE_UNITS, "1Gbit or 125MB/s"
    )


def parse_weights(value: Any) -> Any:
    """Reads weights such as 0.7 0.3, 0.7,0.3, 7:3 or 70% 30%."""
    words = []
    for item in value if isinstance(value, list | tuple) else [value]:
        words += re.findall(r"[^\s,，:]+", item) if isinstance(item, str) else [item]
    try:
        return [
            float(word.removesuffix("%")) / (100 if word.endswith("%") else 1) if isinstance(word, str) else word
            for word in words
        ]
    except ValueError:
        raise ValueError("write numbers, like 0.7 0.3 or 70% 30%") from None


def _or_auto(number: Any, wanted: str) -> PlainValidator:
    def read(value: Any) -> Any:
        if isinstance(value, str) and value.strip().lower() == AUTO:
            return AUTO
        try:
            return TypeAdapter(number, config={"allow_inf_nan": False}).validate_python(value)
        except ValidationError:
            raise ValueError(f"write auto, or {wanted}") from None

    return PlainValidator(read)


def _whole_if_possible(value: float) -> float:
    return int(value) if value.is_integer() else value


def _flag(metavar: str) -> PrimitiveConstructorSpec[Any]:
    """The command line hands the word on as it is, and pydantic reads it."""
    return PrimitiveConstructorSpec(
        nargs=1,
        metavar=metavar,
        instance_from_str=lambda words: words[0],
        is_instance=lambda value: isinstance(value, int | float | str),
        str_from_instance=lambda value: [str(value)],
    )


Count = Annotated[int, Field(gt=0), BeforeValidator(parse_count), _flag("N")]
Steps = Annotated[int, Field(gt=0), BeforeValidator(parse_steps), _flag("N")]
Interval = Annotated[int | str, PlainValidator(parse_interval), _flag("N|TIME")]
CountOrAuto = Annotated[int | Literal["auto"], _or_auto(Count, "a count above 0 such as 16 or 32k"), _flag("N|auto")]
LengthOrAuto = Annotated[int | Literal["auto"], _or_auto(NonNegativeInt, "a whole number from 0 up"), _flag("N|auto")]
_Epochs = Annotated[float, Field(gt=0), AfterValidator(_whole_if_possible)]
_Chance = Annotated[float, Field(ge=0, le=0.9)]
_Number = int | float | Literal["auto"]
EpochsOrAuto = Annotated[_Number, _or_auto(_Epochs, "a number above 0"), _flag("N|auto")]
DecayOrAuto = Annotated[_Number, _or_auto(NonNegativeFloat, "a number from 0 up"), _flag("X|auto")]
ChanceOrAuto = Annotated[_Number, _or_auto(_Chance, "a number from 0 to 0.9"), _flag("X|auto")]
Size = Annotated[float, Field(gt=0), BeforeValidator(parse_size), _flag("SIZE")]
Rate = Annotated[float, Field(gt=0), BeforeValidator(parse_rate), _flag("RATE")]
Seconds = Annotated[float, Field(gt=0), BeforeValidator(parse_seconds), _flag("TIME")]
Memory = Annotated[float, Field(gt=0), BeforeValidator(parse_memory), _flag("SHARE|SIZE")]
Weights = Annotated[
    list[Annotated[float, Field(gt=0)]],
    BeforeValidator(parse_weights),
    PrimitiveConstructorSpec(
        nargs="*",
        metavar="X [X ...]",
        instance_from_str=list,
        is_instance=lambda value: isinstance(value, list),
        str_from_instance=lambda values: list(map(str, values)),
    ),
]


def show_count(count: float) -> str:
    """Writes a number to three digits, in a form that `parse_count` reads."""
    unit = max((unit for unit, size in COUNT_UNITS.items() if size <= max(1, count)), key=COUNT_UNITS.__getitem__)
    return f"{float(f'{count / COUNT_UNITS[unit]:.3g}'):g}{unit if unit == 'k' else unit.upper()}"


def counted(count: int, plural: str) -> str:
    """Returns words such as "1 pair" or "1,200 pairs"."""
    return f"{count:,} {plural.removesuffix('s') if count == 1 else plural}"


def agreeing(count: int, words: str) -> str:
    """The words, with the singular or the plural of each pair in them, as "[is|are] empty" has one."""
    return re.sub(r"\[([^][|]*)\|([^][|]*)]", r"\1" if count == 1 else r"\2", words)


def show_bytes(count: float) -> str:
    """Writes a size in kB, MB or GB."""
    if 0 < count < 1e6:
        return f"{count / 1e3:.0f} kB"
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


def show_rate(bytes_per_second: float) -> str:
    """In Mbit or Gbit a second, as networks are sold."""
    bits = 8 * bytes_per_second
    return f"{bits / 1e9:,.1f} Gbit/s" if bits >= 1e9 else f"{float(f'{bits / 1e6:.3g}'):g} Mbit/s"


def show_seconds(seconds: float) -> str:
    """Writes a time in milliseconds, seconds, minutes or hours."""
    if 0 < seconds < 2:
        return f"{seconds * 1000:,.0f} ms"
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
