"""Tables: where the header is, and each row below it as a record. CSV and TSV are parsed here too."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple, TextIO

from minimind_ds.data.read.formats import MAX_RECORD_CHARACTERS, NOT_UNICODE, BadRecord, Values, numbered_lines
from minimind_ds.errors import InputError

MAX_TITLE_LINES = 20
NO_SEPARATOR = "\x1f"
SEPARATORS = (NO_SEPARATOR, "\t", ",", ";", "|")
NAME = re.compile(r"[A-Za-z\d_.-]{0,30}|\w{1,6}")
QUOTED_QUOTE = re.compile(r'(^|\t)"[^"\t\n]*""', re.MULTILINE)
SENTENCE = re.compile(r"(\S+ ){3,}\S+[.!]|.{4,}[。！]")
UNNAMED = re.compile(r" \(\d+\)")  # as `unique` calls a second column that has no name

Row = Sequence[str]
Rows = Iterator[tuple[int, Row | BadRecord]]  # each with its line


class Title(NamedTuple):
    """A line above the header."""


class HiddenColumn(NamedTuple):
    """A column that a workbook hides. It is not read, so that no output shows it."""

    name: str


class BlankRow(NamedTuple):
    """An empty row between others. It is no record, but a table of replies keeps its place."""


class Wanted(NamedTuple):
    """How a table's header is known."""

    columns: Collection[str]  # it names one of these, in lower case
    advice_for: Callable[[list[str]], str]  # the flags that would read other columns

    def count_in(self, row: Row) -> int:
        return len({cell.strip().strip('"').lower() for cell in row}.intersection(self.columns))

    def is_header(self, row: Row, above: Sequence[Row]) -> bool:
        """One cell may be such a word by chance, in a row that looks like those above it or holds a sentence."""
        if (count := self.count_in(row)) != 1:
            return count > 1
        if all(NAME.fullmatch(cell.strip()) for cell in row):
            return True
        is_like_the_last = bool(above) and 1 < _width(row) <= _width(above[-1])
        return not is_like_the_last and not SENTENCE.fullmatch(row[0].strip())

    def no_header(self, name: str, rows: Sequence[Row]) -> InputError:
        widest = [cell.strip(' "')[:60] for cell in max(rows, key=_width) if cell.strip()]
        if "\ufffd" in "".join(widest):  # a file's head is decoded with replacement
            return InputError(f"{name}, line 1: {NOT_UNICODE}")
        return InputError(
            f"{name}: found no header with a column such as {' or '.join(list(self.columns)[:4])}. The table begins "
            f"with {', '.join(map(repr, widest[:10]))}. If that is no header, add a first row that names the columns. "
            f"{self.advice_for(widest[-2:])}."
        )


def _width(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row)


def unique(name: str, taken: Collection[str]) -> str:
    """`name`, with a number if another column has it."""
    folded = {one.lower() for one in taken}
    names = itertools.chain([name], (f"{name} ({number})" for number in itertools.count(2)))
    return next(one for one in names if one.lower() not in folded)


def records_below(header: Row, above: Iterable[Row], rows: Rows, advice: str = "") -> Values:
    """With `advice`, a row that is wider or narrower than the header is a bad record."""
    yield from ((line, Title()) for line, row in enumerate(above, 1) if _width(row))
    names: list[str] = []
    for name in header:
        names.append(unique(name.strip().strip('"'), names))
    named, blank_rows = _width(header), 0
    for line, row in rows:
        if not isinstance(row, BadRecord) and (not _width(row) or row == header):
            blank_rows += not _width(row) and (bool(row) or len(header) == 1 or not advice)
            continue
        yield from itertools.repeat((line, BlankRow()), blank_rows)
        blank_rows = 0
        if isinstance(row, BadRecord):
            yield line, row
        elif advice and (any(row[len(names) :]) or len(row) < named):
            yield line, BadRecord(f"{len(row)} fields under a header of {len(names)}; {advice}")
        else:
            while len(names) < len(row):  # a sheet may have remarks beside its table
                names.append(unique("", names))
            cells = itertools.zip_longest(names, row, fillvalue="")
            yield line, {name: cell for name, cell in cells if cell or not UNNAMED.fullmatch(name)}


def read_delimited(stream: TextIO, head: str, wanted: Wanted, name: str) -> Values:
    """CSV or TSV, with any usual separator."""
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    lines = head.replace("\0", "").split("\n")[:MAX_TITLE_LINES]
    parsed = {one: [next(csv.reader([line], delimiter=one), []) for line in lines] for one in SEPARATORS}
    for number, (separator, rows) in itertools.product(range(len(lines)), parsed.items()):
        if wanted.is_header(header := rows[number], rows[:number]):
            # Most programs that write tabs quote nothing, so there a quote may be only text.
            may_be_unquoted = separator == "\t" and not QUOTED_QUOTE.search(head)
            after = itertools.islice(numbered_lines(stream), number + 1, None)
            below = _rows(after, separator, header, name, may_be_unquoted)
            return records_below(header, rows[:number], below, f"quote texts that hold {separator!r}")
    raise wanted.no_header(name, max(parsed.values(), key=lambda rows: min(map(_width, rows[:2])))[:2])


def _rows(
    lines: Iterable[tuple[int, str | BadRecord]], separator: str, header: Row, name: str, may_be_unquoted: bool
) -> Rows:
    taken: list[tuple[int, str]] = []  # the lines of the row that is being parsed

    def texts() -> Iterator[str]:
        for number, line in lines:
            if isinstance(line, BadRecord):
                raise InputError(f"{name}, line {number}: {line}")
            taken.append((number, line))
            yield line

    is_spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    reader = csv.reader(texts(), delimiter=separator, strict=True, skipinitialspace=is_spaced)
    while True:
        taken.clear()
        row: Row | BadRecord
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            row = BadRecord(f"not valid CSV ({error}); check the quotes")
        is_doubtful = (separator == "\t" and isinstance(row, BadRecord)) or (may_be_unquoted and len(taken) > 1)
        are_rows = [line.count("\t") == len(header) - 1 for _, line in taken if line.strip()] if is_doubtful else []
        if are_rows and all(are_rows):
            yield from ((number, line.rstrip("\n").split("\t")) for number, line in taken if line.strip())
        elif sum(are_rows) > 1:
            yield taken[0][0], BadRecord("a quote joins lines that look like rows; close it, or save the table as CSV")
        else:
            yield taken[0][0], row
