"""`minimind-ds report`."""

from __future__ import annotations

from pathlib import Path

from tyro.conf import Positional

from minimind_ds.cli.output import JsonFlag, note, print_json, print_table
from minimind_ds.config.settings import Settings
from minimind_ds.errors import InputError
from minimind_ds.paths import is_in_bucket
from minimind_ds.terminal import printable

MAX_RUNS_AS_COLUMNS = 4  # more would not fit a terminal; the page has them all


class Flags(Settings):
    """Write one HTML page on one or several runs, finished or not, and say what looks wrong."""

    runs: Positional[list[Path]]
    """Run folders, or their addresses in a bucket."""
    out: Path | None = None
    """Default: report.html in the run folder or, for several runs or one in a bucket, in the current one."""
    as_json: JsonFlag = False


def run(flags: Flags) -> int:
    """Do the command, and return its exit status."""
    from minimind_ds.report.comparison import Comparison
    from minimind_ds.report.page import comparison_warnings, first_table, write_report

    if not flags.runs:
        raise InputError("name at least one run folder")
    is_one_folder = len(flags.runs) == 1 and not is_in_bucket(flags.runs[0])
    out = flags.out or (flags.runs[0] if is_one_folder else Path()) / "report.html"
    if out.suffix not in (".html", ".htm"):
        raise InputError(f"--out {out} must end in .html")
    if (flags.out or not is_one_folder) and out.is_file() and b"minimind-ds" not in out.read_bytes():
        raise InputError(f"{out} exists, and is no report of minimind-ds. Choose another --out.")
    runs = write_report(flags.runs, out)
    if flags.as_json:
        troubles = {str(run.folder): dict(run.troubles) for run in runs}
        figures = {str(run.folder): run.summary() for run in runs}
        findings = {"troubles": troubles, "warnings": comparison_warnings(runs)}
        print_json({"report": out, "runs": figures, **Comparison(runs).as_json(), **findings})
        return 0
    for warning in comparison_warnings(runs):
        note(f"warning: {warning}")
    if len(runs) <= MAX_RUNS_AS_COLUMNS:
        rows = [[name, *values] for name, values in first_table(runs).items()]
        print_table([["", *(run.folder for run in runs)], *rows])
    if len(runs) > 1:
        print()
        print_table(Comparison(runs).table())
    for run in runs:
        if best := run.best_step():
            print(f"{run.folder}: step {best[0]} had the best validation loss, {best[1]:.4f}")
        for trouble, advice in run.troubles:
            print(printable(f"{run.folder}: {trouble}. {advice}"))
    print(f"wrote {out}")
    return 0
