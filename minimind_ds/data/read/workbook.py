"""The table in an Excel workbook, one row at a time."""

from __future__ import annotations

import itertools
import os
import re
import warnings
from array import array
from collections.abc import Iterator
from contextlib import closing
from tempfile import TemporaryFile
from typing import IO, Any
from xml.etree.ElementTree import iterparse

from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.numbers import BUILTIN_FORMATS
from openpyxl.utils import range_boundaries
from openpyxl.utils.escape import unescape
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS

from minimind_ds.data.read.cells import shown
from minimind_ds.data.read.formats import Values
from minimind_ds.data.read.sources import DataFile, open_archive
from minimind_ds.data.read.tables import MAX_TITLE_LINES, HiddenColumn, Row, Wanted, records_below
from minimind_ds.errors import InputError, MinimindError, first_line

MAX_UNPACKED_BYTES = 2 * 10**9
MERGED = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
NAMESPACE = f"{{{SHEET_MAIN_NS}}}"

# Chinese Excel saves its dates under these numbers. openpyxl does not know them, and would give a count of days.
BUILTIN_FORMATS.update(
    dict.fromkeys((27, 36, 50, 52, 57), 'yyyy"年"m"月"')
    | dict.fromkeys((28, 29, 51, 53, 54, 58), 'm"月"d"日"')
    | dict.fromkeys((32, 34, 55), 'h"时"mm"分"')
    | dict.fromkeys((33, 35, 56), 'h"时"mm"分"ss"秒"')
    | {30: "mm-dd-yy", 31: 'yyyy"年"m"月"d"日"'}
)


class _Strings:
    """A workbook keeps all its texts in one list, which openpyxl would hold in memory. Here they lie on disk."""

    def __init__(self, source: IO[bytes], spool: IO[bytes]) -> None:
        self._spool, self._offsets = spool, array("q", [0])
        events = iterparse(source, ("start", "end"))
        _, root = next(events)
        for event, node in events:
            if event == "end" and node.tag == f"{NAMESPACE}si":
                runs = node.findall(f"{NAMESPACE}t") + node.findall(f"{NAMESPACE}r/{NAMESPACE}t")
                self._offsets.append(self._offsets[-1] + spool.write("".join(run.text or "" for run in runs).encode()))
                root.clear()
        spool.flush()

    def __getitem__(self, number: int) -> str:
        start, end = self._offsets[number : number + 2]
        return os.pread(self._spool.fileno(), end - start, start).decode()


class _Reader(ExcelReader):  # type: ignore[misc]
    def __init__(self, stream: IO[bytes], spool: IO[bytes]) -> None:
        super().__init__(stream, read_only=True, data_only=True, keep_links=False)
        self._spool = spool

    def read_strings(self) -> None:
        if part := self.package.find(SHARED_STRINGS):
            with self.archive.open(part.PartName[1:]) as source:
                self.shared_strings = _Strings(source, self._spool)


def _merged_downwards(sheet: Any) -> dict[int, dict[int, int]]:
    """Maps a merged cell's first row and its column to its last row. They are listed after all rows."""
    merged: dict[int, dict[int, int]] = {}
    with sheet._get_source() as source:
        text = b""
        while block := source.read(1 << 20):
            text = text[-64:] + block
            for column, top, _, bottom in (range_boundaries(found.decode()) for found in MERGED.findall(text)):
                merged.setdefault(top, {})[column - 1] = bottom
    return merged


def _hidden_columns(sheet: Any) -> list[range]:
    """They are listed before all rows. The first column is 0."""
    hidden = []
    with sheet._get_source() as source:
        for _, node in iterparse(source, ("start",)):
            if node.tag == f"{NAMESPACE}sheetData":
                break
            if node.tag == f"{NAMESPACE}col" and node.get("hidden") in ("1", "true"):
                hidden.append(range(int(node.attrib["min"]) - 1, int(node.attrib["max"])))
    return hidden


def _visible_records(
    header: Row, above: list[list[str]], rows: Iterator[tuple[int, Row]], hidden: list[range], wanted: Wanted
) -> Values:
    """A hidden column is read only if it is one that is wanted."""
    kept = {column for column, name in enumerate(header) if wanted.count_in([name])}

    def is_left_out(column: int) -> bool:
        return column not in kept and any(column in some for some in hidden)

    def visible(row: Row) -> Row:
        return [cell for column, cell in enumerate(row) if not is_left_out(column)] if hidden else row

    yield from ((len(above) + 1, HiddenColumn(name)) for column, name in enumerate(header) if is_left_out(column))
    yield from records_below(visible(header), above, ((number, visible(row)) for number, row in rows))


def _rows(sheet: Any, merged: dict[int, dict[int, int]]) -> Iterator[tuple[int, list[str]]]:
    """A cell that is merged over several rows stands in each of them."""
    sheet.reset_dimensions()  # some programs state a size that is too small
    carried: dict[int, tuple[int, str]] = {}
    for number, cells in enumerate(sheet.iter_rows(), 1):
        row = [
            unescape(cell.value) if isinstance(cell.value, str) else shown(cell.value, cell.number_format)
            for cell in cells
        ]
        carried = {column: held for column, held in carried.items() if held[0] >= number}
        for column, (_, text) in carried.items() if any(row) else ():  # else the row above only takes more room
            row += [""] * (column + 1 - len(row))
            row[column] = text
        carried |= {column: (last, row[column]) for column, last in merged.get(number, {}).items() if column < len(row)}
        while row and not row[-1]:
            row.pop()
        yield number, row


def _is_only_a_note(sheet: Any, wanted: Wanted) -> bool:
    """A few lines of text with no header, as on a cover sheet."""
    rows = list(itertools.islice(filter(None, (row for _, row in _rows(sheet, {}))), MAX_TITLE_LINES))
    return len(rows) < MAX_TITLE_LINES and all(sum(map(bool, row)) == 1 and not wanted.count_in(row) for row in rows)


def _sheet_of(workbook: Any, file: DataFile, wanted: Wanted) -> Any:
    """None if there is no data."""
    if file.sheet:
        sheets = [sheet for sheet in workbook.worksheets if sheet.title.casefold() == file.sheet.casefold()]
        if not sheets:
            raise InputError(f"{file.name} has no sheet called {file.sheet}. It has {', '.join(workbook.sheetnames)}.")
        return sheets[0]
    visible = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
    sheets = [sheet for sheet in visible if any(row for _, row in _rows(sheet, {}))]
    sheets = [sheet for sheet in sheets if not _is_only_a_note(sheet, wanted)] or sheets
    if len(sheets) > 1:
        raise InputError(
            f"{file} has several sheets with data: {', '.join(sheet.title for sheet in sheets)}. Name those to read, "
            f"as in '{file}/{sheets[0].title}'."
        )
    return sheets[0] if sheets else None


def read_workbook(stream: IO[bytes], wanted: Wanted, file: DataFile) -> Values:
    """Formulas count as the results that Excel saved with them."""
    with open_archive(stream, file.name, MAX_UNPACKED_BYTES), TemporaryFile() as spool:
        warnings.filterwarnings("ignore", module="openpyxl")  # of styles and extensions that it cannot keep
        try:
            reader = _Reader(stream, spool)
            reader.read()
            if (sheet := _sheet_of(reader.wb, file, wanted)) is None:
                return
            with closing(_rows(sheet, _merged_downwards(sheet))) as rows:  # type: ignore[type-var]
                above: list[list[str]] = []
                for _, row in itertools.islice(rows, MAX_TITLE_LINES):
                    if wanted.is_header(row, above):
                        yield from _visible_records(row, above, rows, _hidden_columns(sheet), wanted)
                        return
                    above.append(row)
            raise wanted.no_header(str(file), above or [[]])
        except MinimindError:
            raise
        except Exception as error:  # openpyxl has no error class of its own
            raise InputError(f"{file} is no whole workbook ({first_line(error)}). Save it again as .xlsx.") from None
