"""`minimind-ds clean`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from pydantic import Field, PositiveInt
from tyro.conf import Positional

from minimind_ds.cli.output import JsonFlag, note, print_json, print_table, warn
from minimind_ds.config.settings import ReadSettings
from minimind_ds.errors import InputError
from minimind_ds.terminal import printable

SHOWN = 5


class Flags(ReadSettings):
    """Remove copies, test questions and junk from a corpus. The files themselves are never changed."""

    paths: Positional[list[str]]
    """Files, folders or globs, in any form that `train` reads."""
    out: Path
    """It gets kept/, for `train --data`, and removed.jsonl, with the reason for each record."""
    against: list[str] = Field(default_factory=list)
    """Test sets or validation files. A record that overlaps one of their items goes."""
    rules: bool = True
    """Remove mojibake, repetition, and documents with hardly any text."""
    strip_boilerplate: bool = False
    """Take the lines that recur across many documents, such as menus and cookie notices, out of the kept texts."""
    workers: PositiveInt | None = None
    """Processes to use. Default: one for each core. The result is the same."""
    as_json: JsonFlag = False


def _print(summary: dict[str, Any], flags: Flags) -> None:
    total = summary["documents"]
    counts = {"documents": total, **summary["removed"], "kept": summary["kept"]}
    print_table([(name, f"{count:,}", f"{count / total:.1%}") for name, count in counts.items()])
    for reason, example in summary["examples"].items():
        cause = example.get("copy_of") or example.get("test_item")
        print(printable(f"\n{reason}: {example['place']}{f', of {cause}' if cause else ''}\n  {example['start']!r}"))
    if items := summary["test_items"]:
        more = "; clean.json names them all" if len(items) > SHOWN else ""
        print(printable(f"\n{len(items):,} test items were found, such as {'; '.join(items[:SHOWN])}{more}"))
    if count := (boilerplate := summary["boilerplate"])["lines"]:
        done = (
            f"were taken out of {boilerplate['stripped']:,} of them"
            if flags.strip_boilerplate
            else "--strip-boilerplate takes them out"
        )
        print(f"\n{count:,} lines recur across many documents, and {done}:")
        print_table(
            [(f"  {one['documents']:,} times", one["line"][:100]) for one in boilerplate["most_common"][: 2 * SHOWN]]
        )
    if not summary["kept"]:
        return
    reading = " and the same flags for its fields" if flags.named_fields else ""
    print(
        printable(
            f"\nTrain with --data {flags.out / 'kept'}{reading}. Read what went in {flags.out / 'removed.jsonl'}."
        )
    )


def run(flags: Flags) -> int:
    """Do the command, and return its exit status."""
    from minimind_ds.data.clean.cleaner import clean

    if not flags.paths:
        raise InputError("name the files to clean")
    summary = clean(
        flags.paths,
        flags.out.expanduser(),
        flags.reading(),
        against=flags.against,
        uses_rules=flags.rules,
        strips_boilerplate=flags.strip_boilerplate,
        workers=flags.workers or len(os.sched_getaffinity(0)),
        warn=warn,
        say=note,
    )
    if flags.as_json:
        print_json(summary)
    else:
        _print(summary, flags)
    if not summary["kept"]:
        note(f"error: no record was kept. {flags.out / 'removed.jsonl'} says why; --no-rules keeps more.")
    return int(not summary["kept"])
