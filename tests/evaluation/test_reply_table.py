"""`generate --out` a table."""

import csv
import datetime

import openpyxl
import pytest
from helpers import write_jsonl
from openpyxl.utils.escape import unescape

from minimind_ds.errors import InputError
from minimind_ds.generation.episode import Episode
from minimind_ds.generation.local import LocalBackend

DAY = datetime.datetime(2024, 3, 5)
ROWS = [["007", "你好", 0.25], ["-5", None, DAY], [None, None, None], ["@x", "=1+1", None], ["a", "two\nlines", 3]]


@pytest.fixture
def echo(stage_files, monkeypatch):
    """The command, for a model that replies with its prompt and a bell. `asked` has the prompts so far."""

    def episodes(self, requests):
        for place, request in enumerate(requests):
            asked.append(request.conversation.messages[-1]["content"])
            if asked[-1] in failing:
                raise KeyboardInterrupt
            yield place, Episode([{"role": "assistant", "content": f"{asked[-1]}\a"}])

    asked, failing = [], set()
    monkeypatch.setattr(LocalBackend, "episodes", episodes)
    return ["generate", stage_files / "chat"], asked, failing


@pytest.fixture
def new(tmp_path):
    book = openpyxl.Workbook()
    for row in [["A title"], ["id", "question", "reply"], *ROWS]:
        book.active.append(row)
    book.active["B6"].data_type, book.active["C3"].number_format = "s", "0%"
    book.save(tmp_path / "new.xlsx")
    return tmp_path / "new.xlsx"


def test_a_workbook_has_every_row_and_no_formula(echo, new, tmp_path, cli):
    assert "has 5 rows, of which 3 have a reply" in cli(*echo[0], "--data", new, "--out", tmp_path / "out.xlsx")
    sheet = openpyxl.load_workbook(tmp_path / "out.xlsx").active
    header, *rows = map(list, sheet.values)
    assert header == ["id", "question", "reply", "reply (2)"] and [row[:3] for row in rows] == ROWS
    assert [row[3] and unescape(row[3]) for row in rows] == [row[1] and f"{row[1]}\a" for row in ROWS]
    assert "f" not in {cell.data_type for row in sheet for cell in row} and sheet["C2"].number_format == "0%"


def test_a_csv_opens_in_excel(echo, new, tmp_path, cli):
    cli(*echo[0], "--data", new, "--out", tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file))[1:] == [
            ["007", "你好", "25%", "你好\a"],
            ["-5", "", "2024-03-05 0:00:00", ""],
            ["", "", "", ""],
            ["'@x", "'=1+1", "", "'=1+1\a"],
            ["a", "two\nlines", "3", "two\nlines\a"],
        ]


def test_it_goes_on_and_never_replaces_a_users_work(echo, new, tmp_path, cli):
    (command, asked, failing), out = echo, tmp_path / "out.csv"
    failing.add("=1+1")
    with pytest.raises(KeyboardInterrupt):
        cli(*command, "--data", new, "--out", out)
    failing.clear()
    for _ in range(2):
        cli(*command, "--data", new, "--out", out)
    assert asked == ["你好", "=1+1", "=1+1", "two\nlines"]
    out.write_text(edited := out.read_text() + "checked\n")
    with pytest.raises(InputError, match="is not as `generate` wrote it"):
        cli(*command, "--data", new, "--out", out)
    assert out.read_text() == edited
    out.unlink()
    cli(
        *command,
        "--data",
        write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a"}, {"prompt": "b", "n": [1]}]),
        "--out",
        out,
    )
    assert out.read_text(encoding="utf-8-sig") == "prompt,n,reply\na,,a\a\nb,[1],b\a\n"


def test_a_table_is_greedy_unless_told_otherwise(stage_files, tmp_path, cli):
    words = ["generate", stage_files / "chat", "--data", stage_files / "prompts.jsonl", "--max-new-tokens", 8]
    for name, flags in {"plain": [], "greedy": ["--temperature", 0], "sampled": ["--temperature", 5]}.items():
        cli(*words, *flags, "--out", tmp_path / f"{name}.csv")
    plain, greedy, sampled = ((tmp_path / f"{name}.csv").read_bytes() for name in ("plain", "greedy", "sampled"))
    assert plain == greedy != sampled
