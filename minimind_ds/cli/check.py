"""`minimind-ds check`."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path

from pydantic import Field, PositiveInt
from tyro.conf import Positional

from minimind_ds.checks.check import FileCheck, check_files
from minimind_ds.cli.output import JsonFlag, note, print_json, print_table
from minimind_ds.config.settings import Settings
from minimind_ds.config.units import Seconds
from minimind_ds.terminal import printable


class Flags(Settings):
    """Lint DeepSpeed JSON files, then train, save and resume a tiny model with each on two CPU ranks."""

    files: Positional[list[str]] = Field(default_factory=list)
    """JSON files, folders of them, or the names of shipped ones."""
    ranks: PositiveInt | None = None
    """The rank count for the batch arithmetic. Default: what the file implies, else 1."""
    lint_only: bool = False
    """Take no steps."""
    strict: bool = False
    """Fail on warnings too."""
    timeout: Seconds = 120
    """After this, a file's steps count as a hang."""
    as_json: JsonFlag = False


def _row(verdict: FileCheck, strict: bool) -> tuple[str, ...]:
    return (
        verdict.file,
        "ok" if verdict.passed(strict) else "FAILED",
        "-" if verdict.gradient_error is None else f"{verdict.gradient_error:.1e}",
        {None: "-", True: "exact", False: "differs"}[verdict.resumed_exactly],
        f"{verdict.seconds:.1f}",
    )


def run(flags: Flags) -> int:
    """Do the command, and return its exit status."""
    names = [
        str(file)
        for name in flags.files
        for file in (sorted(Path(name).glob("*.json")) if Path(name).is_dir() else [name])
    ]
    verdicts = check_files(names, flags.ranks, flags.lint_only, flags.timeout)
    passed = bool(verdicts) and all(verdict.passed(flags.strict) for verdict in verdicts)
    if not verdicts:
        note("error: there are no files to check")
    if flags.as_json:
        print_json({"ok": passed, "files": [{**asdict(v), "ok": v.passed(flags.strict)} for v in verdicts]})
    elif verdicts:
        for verdict in verdicts:
            print(printable("\n  ".join([verdict.file, *(f"{f.level}: {f.message}" for f in verdict.findings)])))
        print()
        print_table(
            [("file", "result", "gradient error", "resume", "seconds"), *(_row(v, flags.strict) for v in verdicts)]
        )
    return 0 if passed else 1
