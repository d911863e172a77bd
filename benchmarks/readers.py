"""The time and the peak memory of reading a table in each container, and of writing a table of replies.

python benchmarks/readers.py [ROWS]    at that many rows, and at ten times as many
"""

from __future__ import annotations

import csv
import multiprocessing
import random
import re
import sys
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS

from minimind_ds.config.settings import ReadSettings
from minimind_ds.data.read.corpus import Corpus
from minimind_ds.evaluation.reply_table import write_workbook


def rows_of(count: int) -> Iterator[list[str]]:
    chance = random.Random(0)
    yield ["question", "answer"]
    for number in range(count):
        yield ["".join(chr(0x4E00 + chance.randrange(3000)) for _ in range(200)), f"class {number % 50}"]


def write_as_excel(path: Path, count: int) -> None:
    """Excel keeps all texts in one list, to which the cells point. openpyxl puts them into the cells."""
    write_workbook(path.with_name("empty.xlsx"), [])
    cells = "".join(
        f'<row><c t="s"><v>{2 * row}</v></c><c t="s"><v>{2 * row + 1}</v></c></row>' for row in range(count + 1)
    )
    strings = "".join(f"<si><t>{cell}</t></si>" for row in rows_of(count) for cell in row)
    with (
        zipfile.ZipFile(path.with_name("empty.xlsx")) as empty,
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as out,
    ):
        out.writestr("xl/strings.xml", f'<sst xmlns="{SHEET_MAIN_NS}">{strings}</sst>')
        for name in empty.namelist():
            listed = f'<Override PartName="/xl/strings.xml" ContentType="{SHARED_STRINGS}"/><Override'
            text = empty.read(name).decode().replace("<Override", listed, 1)
            if "sheet1.xml" in name:
                size = f'<dimension ref="A1:B{count + 1}"/>'
                text = f'<worksheet xmlns="{SHEET_MAIN_NS}">{size}<sheetData>{cells}</sheetData></worksheet>'
            out.writestr(name, text)


def measured(path: Path, count: int, writes: bool) -> str:
    """In a process of its own."""
    began = time.perf_counter()
    if writes:
        write_workbook(path, rows_of(count))
    else:
        assert sum(1 for _ in Corpus([str(path)], ReadSettings()).documents(None)) == count
    peak_kib = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return f"{time.perf_counter() - began:.1f} s, {peak_kib / 1024:.0f} MiB"


def main() -> None:
    rows = int(sys.argv[1]) if len(sys.argv) > 1 else 20_000
    for count in (rows, 10 * rows):
        with TemporaryDirectory() as scratch, multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            folder = Path(scratch)
            with (folder / "a.csv").open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows(rows_of(count))
            with zipfile.ZipFile(folder / "a.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
                archive.write(folder / "a.csv", "a.csv")
            write_as_excel(folder / "a.xlsx", count)
            for name, writes in (("a.csv", False), ("a.zip", False), ("a.xlsx", False), ("out.xlsx", True)):
                figures = pool.apply(measured, (folder / name, count, writes))
                print(
                    f"{count:,} rows, {'writing' if writes else 'reading'} {Path(name).suffix}: {figures}", flush=True
                )


if __name__ == "__main__":
    main()
