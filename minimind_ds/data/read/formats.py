"""File formats. Each reader yields (line, value), where a value that cannot be parsed is a `BadRecord`."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Generator
from typing import IO, Any, NamedTuple, TextIO

from minimind_ds.errors import InputError, missing_extra

MAX_RECORD_CHARACTERS = 16_000_000
MAX_NESTING = 64
READ_CHARACTERS = 1 << 18
TOO_LONG = f"the record is over the limit of {MAX_RECORD_CHARACTERS:,} characters; split it"
TOO_DEEP = f"the record is nested over the limit of {MAX_NESTING} levels"
ONE_ENCODING = "--encoding applies to every file, so convert files that differ to UTF-8"
NOT_UNICODE = (
    "the text is not valid Unicode. Name its encoding: --encoding gbk for Simplified Chinese, big5 for Traditional "
    f"Chinese, cp1252 for a Western language, or gb18030 for Simplified Chinese with rare characters. {ONE_ENCODING}"
)

Values = Generator[tuple[int, Any], None, None]
WRAPPERS = ("data", "records", "rows", "items", "examples", "instances", "samples", "dataset", "train")
# An object's opening, any plain fields, and the start of a list of objects under one of those names.
_WRAPPER_OPENING = re.compile(
    rf'(\s*\{{(?:\s*"[^"\\]*"\s*:\s*(?:"[^"\\]*"|[\w.+-]+)\s*,)*)\s*"(?:{"|".join(WRAPPERS)})"\s*:\s*(?=\[\s*\{{)',
    re.IGNORECASE,
)
_DECODER = json.JSONDecoder(strict=False)
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")


class BadRecord(Exception):
    """One record is unusable, and the rest of its file may be fine."""


class WrapperField(NamedTuple):
    """A field of the object around a file's list of records."""

    name: str
    value: Any


def wrapped_list(value: Any) -> str | None:
    """The field that holds the records, if `value` is an object around a list of them, as {"data": [...]} is."""
    if not isinstance(value, dict):
        return None
    lists = [name for name, item in value.items() if isinstance(item, list) and item]
    named = [name for name in lists if name.lower() in WRAPPERS]
    if len(named) == 1 and (isinstance(value[named[0]][0], dict) or len(value) == 1):
        return str(named[0])
    return lists[0] if len(value) == len(lists) == 1 and isinstance(value[lists[0]][0], dict) else None


def numbered_lines(stream: TextIO) -> Values:
    """A line that is too long is a `BadRecord`."""
    for number in itertools.count(1):
        line = stream.readline(MAX_RECORD_CHARACTERS + 1)
        if not line:
            return
        if len(line) <= MAX_RECORD_CHARACTERS:
            yield number, line.lstrip("\ufeff")  # `cat` of files with BOMs leaves some in the middle
            continue
        yield number, BadRecord(TOO_LONG)
        while line and not line.endswith("\n"):
            line = stream.readline(READ_CHARACTERS)


def _separated_lines(stream: TextIO, separator: re.Pattern[str] | None) -> Values:
    """The lines, cut at each `separator`. None stands in the place of each, and at the end of the file."""
    for number, line in numbered_lines(stream):
        first, *others = separator.split(line) if separator and isinstance(line, str) and "<" in line else [line]
        yield number, first
        for part in others:
            yield number, None
            yield number, part.lstrip(" ")
    yield 0, None


def read_text(stream: TextIO, split: str, separator: re.Pattern[str] | None = None) -> Values:
    """Plain text, as one document for each line, paragraph or file. A `separator` also ends one, and is left out."""
    held: list[str] = []
    first = size = 0
    for number, line in _separated_lines(stream, separator):
        if isinstance(line, BadRecord):
            yield number, line
            continue
        blank = line is None or not line.strip()
        if line is not None and (not blank or (held and split == "file")):
            first = first or number
            if size <= MAX_RECORD_CHARACTERS:
                held.append(line)
                size += len(line)
                if size > MAX_RECORD_CHARACTERS:
                    yield first, BadRecord(f"{TOO_LONG}, as --text-split paragraph or line does")
        if held and (line is None or split == "line" or (blank and split == "paragraph")):
            if size <= MAX_RECORD_CHARACTERS:
                yield first, "".join(held).rstrip()
            held, first, size = [], 0, 0


def _within_nesting_limit(value: Any) -> Any:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        level = [item for item in level if isinstance(item, dict | list)]
        if not level:
            return value
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return BadRecord(TOO_DEEP)


def parse_json(text: str) -> Any:
    """The value, or a `BadRecord`."""
    try:
        return _within_nesting_limit(_DECODER.decode(text))
    except RecursionError:
        return BadRecord(TOO_DEEP)
    except ValueError as error:
        return _invalid_json(error)


def _invalid_json(error: ValueError) -> BadRecord:
    return BadRecord(f"not valid JSON ({getattr(error, 'msg', error)}); the record may be cut off")


def read_json(stream: TextIO, head: str, path: str) -> Values:
    """JSON Lines, one array, or pretty-printed objects one after another."""
    # A wrapper that ends within the head is read as one value, and unwrapped only if it proves to be no record.
    if (opening := _WRAPPER_OPENING.match(head)) and not _first_value_ends_in(head):
        return _JsonStream(stream, True, path).unwrapped(opening)
    lines = [line.strip() for line in head.split("\n") if line.strip()]
    is_array = bool(lines) and lines[0].startswith("[")
    if len(lines) > 1 and is_array and isinstance(parse_json(lines[0]), list):
        is_array = False  # a list of messages on each line
    # In JSON Lines the second line starts a record, also when the first is damaged.
    is_pretty = len(lines) > 1 and lines[0].startswith("{") and not lines[0].endswith("}") and lines[1][0] != "{"
    if is_array or is_pretty or (lines and lines[0].endswith("[")):
        return _JsonStream(stream, is_array, path).values()
    return (
        (number, line if isinstance(line, BadRecord) else parse_json(line.strip().removesuffix(",")))
        for number, line in numbered_lines(stream)
        if isinstance(line, BadRecord) or line.strip()
    )


def _first_value_ends_in(head: str) -> bool:
    try:
        _DECODER.raw_decode(head.lstrip())
    except (ValueError, RecursionError):
        return False
    return True


class _JsonStream:
    """Values that span lines, read through a bounded buffer."""

    def __init__(self, stream: TextIO, is_array: bool, path: str) -> None:
        self.stream, self.is_array, self.path = stream, is_array, path
        self.buffer, self.offset, self.line = "", 0, 1

    def unwrapped(self, opening: re.Match[str]) -> Values:
        """The records of the list that follows `opening`, and the fields around it."""
        self._read_more()
        self._advance(opening.end())
        yield from self.values(one_array=True)
        line, rest = self.line, self.buffer[self.offset :] + self.stream.read(MAX_RECORD_CHARACTERS)
        around = parse_json(f'{opening[1]} "": null {rest}')
        if isinstance(around, BadRecord):
            yield line, around
        else:
            yield from ((line, WrapperField(name, value)) for name, value in around.items() if name)

    def values(self, one_array: bool = False) -> Values:
        in_array = False
        while character := self._next_character():
            if self.is_array and character == ("]" if in_array else "["):
                in_array = not in_array
                self._advance(self.offset + 1)
                if one_array and not in_array:
                    return
                continue
            line, value = self.line, self._value()
            yield line, value[0] if isinstance(value, tuple) else value
            if isinstance(value, BadRecord) and not self._skip_to_next_record(line):
                return
        if in_array:
            yield self.line, BadRecord("the array has no closing bracket; the file may be cut off")

    def _read_more(self) -> bool:
        more = self.stream.read(max(READ_CHARACTERS, len(self.buffer) - self.offset))
        # The start of the line stays, since its indent tells where the next record begins.
        keep = max(0, self.offset - 80)
        self.buffer, self.offset = self.buffer[keep:] + more, self.offset - keep
        return bool(more)

    def _advance(self, end: int) -> None:
        self.line += self.buffer.count("\n", self.offset, end)
        self.offset = end

    def _next_character(self) -> str:
        while True:
            gap = _BETWEEN_VALUES.match(self.buffer, self.offset)
            self._advance(gap.end() if gap else self.offset)
            if self.offset < len(self.buffer) or not self._read_more():
                return self.buffer[self.offset : self.offset + 1]

    def _value(self) -> tuple[Any] | BadRecord:
        """The parsed value in a tuple, or the reason why the buffer did not advance."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self.buffer, self.offset)
            except RecursionError:
                return BadRecord(TOO_DEEP)
            except json.JSONDecodeError as error:
                unfinished = error.msg.startswith("Unterminated") or error.pos > len(self.buffer) - 16
                if unfinished and len(self.buffer) - self.offset > MAX_RECORD_CHARACTERS:
                    return BadRecord(TOO_LONG)
                if not (unfinished and self._read_more()):
                    return _invalid_json(error)
            except ValueError as error:
                return _invalid_json(error)
            else:
                too_long = end - self.offset > MAX_RECORD_CHARACTERS
                self._advance(end)
                return (BadRecord(TOO_LONG) if too_long else _within_nesting_limit(value),)

    def _skip_to_next_record(self, line: int) -> bool:
        indent = self.buffer[self.buffer.rfind("\n", 0, self.offset) + 1 : self.offset]
        if indent.strip():
            raise InputError(f"{self.path}, line {line}: a bad record inside a one-line array cannot be skipped")
        opening = f"\n{indent}{{"
        while (found := self.buffer.find(opening, self.offset)) < 0:
            self._advance(max(self.offset, len(self.buffer) - len(opening)))
            if not self._read_more():
                return False
        self._advance(found + 1)
        return True


def read_columnar(stream: IO[bytes], head: bytes, path: str) -> Values:
    """Parquet or Arrow, one record a row."""
    try:
        import pyarrow
        import pyarrow.ipc
        import pyarrow.parquet
    except ImportError:
        raise missing_extra("pyarrow", f"reading {path}") from None
    is_parquet = head.startswith(b"PAR1") or ".parquet" in path.lower()
    try:
        if is_parquet:
            batches = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False).iter_batches(256)
        elif head.startswith(b"ARROW1"):
            file = pyarrow.ipc.open_file(stream)
            batches = map(file.get_batch, range(file.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(stream)  # what Hugging Face `datasets` saves
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield number, {name: _without_nulls(value) for name, value in row.items()}
    except (pyarrow.ArrowException, OSError) as error:
        kind = "Parquet" if is_parquet else "Arrow"
        raise InputError(f"{path} is not a whole {kind} file ({error}). Download or copy it again.") from None


def _without_nulls(value: Any) -> Any:
    """A column's objects all have the same keys, so each gets nulls for those of the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
