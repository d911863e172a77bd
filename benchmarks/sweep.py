"""Train once for every combination of some settings, and print the validation losses.

    python benchmarks/sweep.py results/sweep '{"data": "corpus.jsonl", "model": "demo", "tokens": "500k"}' \\
        '{"optimizer": ["adamw", "muon"], "lr": [1e-3, 3e-3], "seed": [0, 1]}'

Runs that are finished are not repeated, so a sweep can be stopped and widened.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import sys
from pathlib import Path

from minimind_ds import MinimindError, TrainSettings, run_training
from minimind_ds.run_files import METRICS, read_lines


def main(folder: str, fixed: str, *grids: str) -> None:
    for grid in map(json.loads, grids):
        for values in itertools.product(*grid.values()):
            point = dict(zip(grid, values, strict=True))
            out = Path(folder) / ",".join(f"{name}={value}" for name, value in sorted(point.items()))
            try:
                with contextlib.redirect_stdout(sys.stderr):
                    result = run_training(TrainSettings(**json.loads(fixed) | point, out=out, report_to=[]))
            except MinimindError as error:
                print(out.name, f"failed: {error}", flush=True)
                continue
            if result.status == "paused":
                return
            print(out.name, f"{read_lines(out / METRICS)[-1]['valid_loss']:.4f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
