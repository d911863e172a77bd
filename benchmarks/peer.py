"""What the peers share: the workload that `minimind-ds bench` wrote, and the result it reads back."""

from __future__ import annotations

import argparse
import json
import os
import resource
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch._dynamo.utils import counters
from transformers import AutoConfig, AutoModelForCausalLM

IGNORE = -100


def arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser()
    parser.add_argument("--workload", type=Path, required=True)
    parser.add_argument("--result", type=Path, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--documents-per-step", type=int, required=True)
    parser.add_argument("--micro-batch-size", type=int, required=True)
    parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], required=True)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--train-flags", type=json.loads, help="those of our own run, in the scaling suite")
    parser.add_argument("--seed", type=int, default=0)
    return parser


def documents(workload: Path, split: str) -> list[torch.Tensor]:
    saved = np.load(workload / f"{split}.npz")
    return list(torch.from_numpy(saved["tokens"].astype(np.int64)).split(saved["lengths"].tolist()))


def model(workload: Path, seed: int) -> Any:
    torch.manual_seed(seed)
    config = AutoConfig.from_pretrained(workload)
    config.use_cache = False
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32)


class Recorder:
    """Times each step by the wall clock, in the fields of our own metrics.jsonl."""

    def __init__(self) -> None:
        self.steps: list[dict[str, float]] = []
        self.graphs = 0
        self.startup_seconds = time.time() - psutil.Process().create_time()
        self.restart_clock()

    def restart_clock(self) -> None:
        self.since, self.sent = time.perf_counter(), psutil.net_io_counters().bytes_sent

    def step(self, tokens: int, positions: float) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            memory = torch.cuda.max_memory_allocated()
        else:
            memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        rate = tokens / (time.perf_counter() - self.since)
        figures = {"tokens": tokens, "tokens_per_second": rate, "fill": tokens / positions, "memory_bytes": memory}
        earlier, self.graphs = self.graphs, counters["stats"]["unique_graphs"]
        figures["sent_bytes"] = psutil.net_io_counters().bytes_sent - self.sent
        self.steps.append({**figures, "compiled": self.graphs > earlier})
        self.restart_clock()

    def write(self, path: Path) -> None:
        if os.environ.get("RANK", "0") == "0":
            path.write_text(json.dumps({"startup_seconds": self.startup_seconds, "steps": self.steps}))
