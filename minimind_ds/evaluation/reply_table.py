"""A table of replies, as CSV or as a workbook: every row of the input, with a column for the model's reply."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from minimind_ds import files
from minimind_ds.data.read.cells import Cell
from minimind_ds.data.read.tables import UNNAMED, unique
from minimind_ds.errors import InputError
from minimind_ds.evaluation.answerer import PromptFiles
from minimind_ds.evaluation.reply_file import Line, ReplyFile

ADDED = ("confidence", "raw_score", "reward", "cut")  # the columns that may follow the reply
MAX_ROWS, MAX_CELL_CHARACTERS = 1_048_575, 32_767  # Excel's, below a header
# Excel runs a CSV's cell that begins like this, unless it is a plain number.
LIKE_A_FORMULA = re.compile(r"(?![-+][\d.,]+%?\Z)\s*[-=+@＝＋－＠]")
# What XML cannot hold, and text that Excel would take for the escape of such a character.
NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[\dA-Fa-f]{4}_)")


def _text(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, dict | list | bool) else str(value)
    return "" if value is None else text.encode(errors="replace").decode()


def _write_csv(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    with path.open("w", encoding="utf-8-sig", newline="") as file:  # without the mark, Excel garbles Chinese
        csv.writer(file).writerows(
            [f"'{text}" if LIKE_A_FORMULA.match(text) else text for text in map(_text, row)] for row in rows
        )


def write_workbook(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    """One row at a time. A text stays a text, whatever it looks like."""
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet("replies")

    def cell_of(value: Any) -> Any:
        if isinstance(value, Cell):
            cell = WriteOnlyCell(sheet, value.value)
            cell.number_format = value.number_format
        elif type(value) in (int, float) and abs(value) < 1e11:  # Excel would round an id that is longer
            cell = WriteOnlyCell(sheet, value)
        elif text := NEEDS_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", _text(value)):
            cell = WriteOnlyCell(sheet, text)
            cell.data_type = "s"  # also if it begins with =
        else:
            cell = None
        return cell

    for row in rows:
        sheet.append(list(map(cell_of, row)))
    workbook.save(path)


class ReplyTable:
    """A table cannot be added to. So the replies go to a hidden file of JSON lines, and it is made from that."""

    def __init__(self, path: Path, prompts: PromptFiles) -> None:
        self._path, self._prompts = path, prompts
        self._is_workbook = path.suffix.lower() == ".xlsx"
        self._digests = files.sibling(path, ".sha256.json")  # of the tables that were written there
        self.journal = files.sibling(path, ".jsonl")
        if self._is_workbook and (prompts.rows > MAX_ROWS or prompts.longest_cell > MAX_CELL_CHARACTERS):
            raise InputError(
                f"a workbook holds at most {MAX_ROWS:,} rows, and {MAX_CELL_CHARACTERS:,} characters in a cell. "
                "--data has more, so choose a .csv as --out."
            )
        self._require_unedited()
        if self._digests.is_file() and not path.exists():  # the user has deleted it, to start again
            self.journal.unlink(missing_ok=True)
            self._digests.unlink()

    def _require_unedited(self) -> list[str]:
        """Returns its digest, if it exists."""
        ours = files.read_json(self._digests).get("sha256", []) if self._digests.is_file() else []
        there = [files.file_digest(self._path)] if self._path.exists() else []
        if not set(there) <= set(ours):
            raise InputError(f"{self._path} exists, and is not as `generate` wrote it. Choose another --out.")
        return there

    def write(self, replies: ReplyFile) -> None:
        """The file is written whole or not at all."""
        there = self._require_unedited()
        with files.atomic_file(self._path) as partial:
            (write_workbook if self._is_workbook else _write_csv)(partial, self._rows(replies))
            files.write_json(self._digests, {"sha256": [*there, files.file_digest(partial)]})

    def _rows(self, replies: ReplyFile) -> Iterator[list[Any]]:
        columns = list(self._prompts.input_columns)
        added = list(dict.fromkeys(["reply", *(key for _, line in replies.lines() for key in _cells_of(line))]))
        yield ["" if UNNAMED.fullmatch(name) else name for name in columns] + [unique(name, columns) for name in added]
        lines = replies.lines()
        answered, line = next(lines, (-1, {}))
        for row, prompt in self._prompts.input_rows():
            cells = {}
            if prompt == answered:
                cells = _cells_of(line)
                answered, line = next(lines, (-1, {}))
            yield [*map(row.get, columns), *map(cells.get, added)]


def journal_line(line: Line) -> Line:
    """Returns only what the table needs. The journal is hidden and outlives the table, so it gets none of the input."""
    return {"messages": line["messages"][-1:]} | {key: line[key] for key in (*ADDED, "prompt_index") if key in line}


def _cells_of(line: Line) -> dict[str, Any]:
    return {"reply": line["messages"][-1].get("content")} | {key: line[key] for key in ADDED if key in line}
