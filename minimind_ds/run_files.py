"""Read a run folder's JSON files, also while the run is writing them. Needs no torch."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from minimind_ds.errors import InputError
from minimind_ds.files import read_json, require_format

FORMAT_VERSION = 1
RUN, METRICS, EVENTS = "run.json", "metrics.jsonl", "events.jsonl"
PRODUCER = "minimind-ds"


def read_run(folder: Path) -> dict[str, Any]:
    """The folder's run.json."""
    run = read_json(folder / RUN) if (folder / RUN).is_file() else {}
    if run.get("producer") != PRODUCER:
        raise InputError(f"{folder} is not a run folder of minimind-ds")
    require_format(run, FORMAT_VERSION, folder / RUN)
    return run


def read_lines(path: Path) -> list[dict[str, Any]]:
    """A line that a kill has cut off is left out."""
    records = []
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        with suppress(ValueError):
            record = json.loads(line)
            if isinstance(record, dict) and "step" in record:
                records.append(record)
    return records
