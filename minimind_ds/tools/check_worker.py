"""What each rank of `minimind-ds check` runs: one step to compare, then a resumed and an uninterrupted run."""

from __future__ import annotations

import os
import sys
import time
from dataclasses import astuple
from pathlib import Path

from minimind_ds.config import deepspeed_file
from minimind_ds.config.precision import stated_precision
from minimind_ds.config.settings import TrainSettings
from minimind_ds.files import file_digest, write_json
from minimind_ds.run_files import read_run
from minimind_ds.runtime.cluster import Cluster, disconnect, join
from minimind_ds.runtime.device import EMULATE_PRECISION
from minimind_ds.runtime.signals import StopRequest
from minimind_ds.tools.check import RESULT
from minimind_ds.tools.reference import first_step_errors
from minimind_ds.train.run import Run

SAFE_LOSS_SCALE_POWER = 12


def _write_inputs(folder: Path) -> None:
    # Uneven lengths, so that a wrong weighting of micro-batches shows.
    lines = (" ".join(f"w{start * word % 23}" for word in range(1 + start * 7 % 13)) for start in range(500))
    (folder / "corpus.txt").write_text("\n".join(lines))
    file = deepspeed_file.load(str(folder / "ds.json"))
    # A high first scale only skips steps until it has fallen, and the first step must count.
    if file.get("fp16.initial_scale_power", 0) > SAFE_LOSS_SCALE_POWER:
        lowered = file.as_written["fp16"] | {"initial_scale_power": SAFE_LOSS_SCALE_POWER}
        write_json(folder / "ds.json", file.as_written | {"fp16": lowered})


def check_config(folder: Path, cluster: Cluster, stop: StopRequest) -> None:
    """Train with the folder's ds.json, and leave the result beside it."""
    cluster.run_on_leader(lambda: _write_inputs(folder))
    whole = TrainSettings(
        deepspeed_config=str(folder / "ds.json"),
        data=[str(folder / "corpus.txt")],
        out=folder / "whole",
        cache_dir=folder / "cache",
        model="tiny",
        max_seq_len=16,
        steps=3,
        compile=False,
        precision=None if stated_precision(deepspeed_file.load(str(folder / "ds.json"))) else "fp32",
        report_to=[],
    )
    parts = whole.model_copy(update={"out": folder / "parts"})
    for settings in (parts.model_copy(update={"stop_after": 1}), parts, whole):
        Run(settings, cluster, stop).execute()
    if cluster.is_leader:
        digests = [file_digest(run.out / "model/model.safetensors") for run in (parts, whole)]
        result = {
            "precision": read_run(whole.out)["settings"]["precision"],
            "gradient_error": max(astuple(first_step_errors(parts))),
            "resumed_exactly": digests[0] == digests[1],
            "ended_at": time.time(),
        }
        write_json(folder / RESULT, result)


def main(folders: list[str]) -> None:
    """Check each folder's config in turn."""
    os.environ[EMULATE_PRECISION] = "1"
    stop = StopRequest()
    with join(stop) as cluster:
        for folder in folders:
            check_config(Path(folder), cluster, stop)
    disconnect()


if __name__ == "__main__":
    main(sys.argv[1:])
