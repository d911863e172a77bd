"""Runs of `minimind-ds train`, with the driver's and the compiler's counts: observed.py RESULT_FILE RUNS_AS_JSON

It only watches, except for `play_stage_3` and a run's ballast.
"""

import json
import os
import struct
import sys
from pathlib import Path

import torch
from torch._dynamo.utils import counters

from minimind_ds.cli.main import dispatch
from minimind_ds.runtime import cluster
from minimind_ds.train.logs.logger import RunLogger

COUNTED = ("aten", "triton", "matmuls", "waits", "copies", "collectives", "allocations")


def snapshot():
    counts = struct.unpack_from("7q", Path(os.environ["NULL_COUNTS"]).read_bytes())
    compiler = {"graphs": counters["stats"]["unique_graphs"], "graph_breaks": sum(counters["graph_break"].values())}
    return dict(zip(COUNTED, counts, strict=True)) | compiler


def train(flags, ballast_bytes=0):
    """The counts before the first step, and after each. Ballast fills the card after the first step."""
    seen, ballast = [], []
    record, continue_from = RunLogger.record, RunLogger.continue_from

    def watched_start(*arguments):
        continue_from(*arguments)
        seen.append(snapshot())

    def watched_record(*arguments):
        record(*arguments)
        seen.append(snapshot())
        if ballast_bytes and not ballast:
            torch.cuda.empty_cache()
            size = min(ballast_bytes, torch.cuda.mem_get_info()[0] - 2**29)
            ballast.append(torch.empty(size, dtype=torch.uint8, device="cuda"))

    RunLogger.record, RunLogger.continue_from = watched_record, watched_start
    try:
        assert dispatch(["train", *flags]) == 0
    finally:
        RunLogger.record, RunLogger.continue_from = record, continue_from
    return seen


def play_stage_3():
    """ZeRO-3 sends lists of parameter numbers through the device, and asserts that they come back."""
    from deepspeed.runtime.zero import partition_parameters, partitioned_param_coordinator, stage3, utils

    for module in (partition_parameters, partitioned_param_coordinator, stage3, utils):
        module.assert_ints_same_as_other_ranks = lambda ints: None


if __name__ == "__main__":
    result, runs = Path(sys.argv[1]), json.loads(sys.argv[2])
    if any("zero3.json" in run["flags"] for run in runs):
        play_stage_3()
    seen = [train(**run) for run in runs]
    if os.environ["RANK"] == "0":
        result.write_text(json.dumps(seen))
    cluster.disconnect()
