"""Read a run folder's JSON files, also while the run is writing them. Needs no torch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

from minimind_ds.errors import InputError
from minimind_ds.files import read_json, require_format

FORMAT_VERSION = 1
RUN, METRICS, EVENTS = "run.json", "metrics.jsonl", "events.jsonl"
ABANDONED = "abandoned.jsonl"  # the metrics of steps that were taken again
PRODUCER = "minimind-ds"
LINES_AT_ONCE = 10_000
MIN_STEPS_TO_JUDGE = 20
Record = dict[str, Any]
# Each metric's value at every step, with NaN where it has none. Far smaller than the records.
Columns = dict[str, NDArray[np.float64]]
# `skipped` as a number.
SKIP_CODES = {"loss_scale": 1.0, "non_finite": 2.0}


def read_run(folder: Path) -> dict[str, Any]:
    """The folder's run.json."""
    run = read_json(folder / RUN) if (folder / RUN).is_file() else {}
    if run.get("producer") != PRODUCER:
        remedy = ", or its run.json is lost: the train command writes that again" if (folder / METRICS).exists() else ""
        raise InputError(f"{folder} is not a run folder of minimind-ds{remedy}")
    require_format(run, FORMAT_VERSION, folder / RUN)
    return run


def parse_line(line: bytes) -> Record | None:
    """A step's metrics or an event. None for a line that a kill has cut off, or that is not ours."""
    try:
        record = from_json(line)
    except ValueError:
        return None
    if not isinstance(record, dict) or not isinstance(record.get("step"), int):
        return None
    is_metrics = isinstance(record.get("tokens"), int) and isinstance(record.get("seconds"), int | float)
    is_event = isinstance(record.get("kind"), str) and isinstance(record.get("message"), str)
    return record if is_metrics or is_event else None


def each_record(path: Path) -> Iterator[Record]:
    """Of metrics.jsonl or events.jsonl; none if there is no such file."""
    if path.is_file():
        with path.open("rb") as file:
            yield from filter(None, map(parse_line, file))


def read_lines(path: Path) -> list[Record]:
    """Returns the records of `each_record` as a list."""
    return list(each_record(path))


def as_columns(records: Iterable[Record]) -> Columns:
    """The numbers of metrics records."""
    records = iter(records)
    parts: list[tuple[int, Columns]] = []
    while some := list(itertools.islice(records, LINES_AT_ONCE)):
        keys = set().union(*some)
        parts.append((len(some), {key: _column([record.get(key) for record in some]) for key in keys}))
    keys = set().union(*(columns for _, columns in parts))
    return {key: np.concatenate([own.get(key, np.full(count, np.nan)) for count, own in parts]) for key in keys}


def _column(values: list[Any]) -> NDArray[np.float64]:
    try:
        return np.fromiter(values, np.float64, len(values))  # None becomes NaN
    except (ValueError, TypeError):
        return np.array([v if isinstance(v, int | float) else SKIP_CODES.get(str(v), math.nan) for v in values], float)


def series(metrics: Columns, key: str, first_step: int = 0) -> NDArray[np.float64]:
    """One metric's values, where it has any."""
    values = metrics.get(key, np.zeros(0))[first_step:]
    return values[~np.isnan(values)]


def early_and_late(values: NDArray[np.float64]) -> tuple[float, float]:
    """The means of the first and the last tenth, of five values at least."""
    tenth = max(5, len(values) // 10)
    return (float(values[:tenth].mean()), float(values[-tenth:].mean())) if len(values) else (0.0, 0.0)
