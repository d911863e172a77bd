"""Run one contender once, in a fresh process, and sum up its steps."""

from __future__ import annotations

import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from minimind_ds.bench.contenders import Contender
from minimind_ds.bench.workload import Workload
from minimind_ds.config.precision import Precision, has_fp32_weights
from minimind_ds.config.settings import PrecisionFlag
from minimind_ds.errors import RunError
from minimind_ds.run_files import METRICS, read_lines, read_run
from minimind_ds.runtime import device as devices
from minimind_ds.runtime.launch_env import NO_STRAY_MODULES, child_environment, deepspeed_command, run_job
from minimind_ds.zero import precision

# The allocator settings that minimind-ds makes for itself on a CPU. The peers get them too.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40), "THP_MEM_ALLOC_ENABLE": "1"}


def machine(wanted: PrecisionFlag) -> tuple[torch.device, Precision, list[str]]:
    """The device, the precision that all contenders get on it, and the names of its GPUs."""
    device = devices.pick()
    on_gpu = device.type == "cuda"
    arithmetic, _ = precision.choose(wanted, None, devices.native_formats(device), not on_gpu)
    return device, arithmetic, visible_gpus(torch.cuda.device_count()) if on_gpu else []


def visible_gpus(count: int) -> list[str]:
    """The names of the `count` GPUs that this process sees."""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    return chosen.split(",")[:count] if chosen else [str(index) for index in range(count)]


class OutOfTime(RunError):
    """`--time-limit` left no room for this trial."""


@dataclass(frozen=True)
class Trial:
    """One run of one contender."""

    steps: list[dict[str, Any]]
    startup_seconds: float  # until step 1 could begin, less compiling
    compile_seconds: float  # trial passes before step 1; what step 1 itself compiles is added in `summarise`
    reduced_bytes: int | None = None


@dataclass(frozen=True)
class Runner:
    """What all trials of a benchmark share."""

    workload: Workload
    peers: Path | None
    precision: str
    rows_per_step: int
    scratch: Path
    deadline: float | None = None  # on the monotonic clock
    gpus: Sequence[str] = ()  # as CUDA_VISIBLE_DEVICES names them; none on a CPU

    def run(self, contender: Contender, micro_batch_size: int, steps: int, eval_every: int | None = None) -> Trial:
        """Take `steps` steps. A trial that fails, or that does not run as asked, raises `RunError`."""
        rows = contender.rows_per_step or self.rows_per_step
        out = self.scratch / str(time.monotonic_ns())
        flags = ["--micro-batch-size", str(micro_batch_size), "--precision", self.precision]
        flags += ["--steps", str(steps), "--eval-every", str(eval_every)] if eval_every else []
        if contender.peer_script and self.peers:
            flags += ["--workload", str(self.workload.folder), "--result", str(out), "--steps", str(steps)]
            flags += ["--documents-per-step", str(self.workload.hand_to_peers(steps, rows))]
            launcher = self._launcher(1) if "--zero2" in contender.flags else [sys.executable]
            self.execute([*launcher, str(self.peers / contender.peer_script), *flags, *contender.flags], contender)
            result = json.loads(out.read_text())
            return Trial(result["steps"], result["startup_seconds"], 0.0)
        # Stopping short of the run's length spares the final evaluation.
        flags += [] if eval_every else ["--steps", str(steps + 1), "--stop-after", str(steps)]
        flags += ["--out", str(out), "--tokens-per-step", str(rows * self.workload.max_seq_len), "--optimizer", "adamw"]
        launcher = [*self._launcher(contender.ranks), "--module"] if contender.ranks > 1 else [sys.executable, "-m"]
        started = time.time()
        command = [*launcher, "minimind_ds", "train", *self.workload.train_flags, *flags, *contender.flags]
        self.execute(command, contender)
        run = read_run(out)
        if fallbacks := run.get("fallbacks"):
            raise RunError(f"{contender.name} did not run as asked: {fallbacks[0]}")
        warm_up = run["warm_up_seconds"]
        trial = Trial(read_lines(out / METRICS), run["ready_at"] - started - warm_up, warm_up, _reduced_bytes(run))
        shutil.rmtree(out)
        return trial

    def _launcher(self, ranks: int) -> list[str]:
        # Told a number of GPUs, the launcher would take the machine's first ones, whichever are visible.
        return deepspeed_command(None if self.gpus else ranks)

    def execute(self, command: list[str], contender: Contender, checkout: Path | None = None) -> None:
        """With `checkout`, the command imports that repository's package in place of this one."""
        time_left = None if self.deadline is None else self.deadline - time.monotonic()
        environment = child_environment(**ALLOCATOR, **NO_STRAY_MODULES)
        if checkout:
            environment["PYTHONPATH"] = str(checkout.absolute())
        if self.peers:  # their scripts import each other
            environment["PYTHONPATH"] += f"{os.pathsep}{self.peers.absolute()}"
        # Every contender gets the same card. The Trainer would spread over all that it sees.
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(self.gpus[: contender.ranks])
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            status = run_job(command, environment, log, time_left)
            log.seek(0)
            lines = [line.strip() for line in log if line.strip() and "[launch.py" not in line]
        if status is None:
            raise OutOfTime(f"{contender.name}: a trial did not fit in --time-limit")
        if status:
            causes = [line for line in lines if "error" in line.lower()] or lines or [f"status {status}"]
            raise RunError(f"{contender.name} failed: {causes[-1]}")


def _reduced_bytes(run: dict[str, Any]) -> int:
    """The gradient is reduced once a step with fp32 weights, and else once a micro-batch in 16 bits."""
    parameters, settings = run["trainable_parameters"], run["settings"]
    return parameters * (4 if has_fp32_weights(settings["precision"]) else 2 * settings["accumulation_steps"])


def step_seconds(step: dict[str, Any]) -> float:
    """`step` is a line of metrics.jsonl."""
    return float(step["tokens"] / step["tokens_per_second"])


def _timed(steps: list[dict[str, Any]], warm_up_steps: int) -> list[dict[str, Any]]:
    """A peer may meet a new shape, and compile again, at any step."""
    later = steps[warm_up_steps:]
    return [step for step in later if not step.get("compiled")] or later


def summarise(trials: list[Trial], warm_up_steps: int) -> dict[str, Any]:
    """A trial's rate is its real tokens over its time, after the warm-up steps."""
    measured = [_timed(trial.steps, warm_up_steps) for trial in trials]
    rates = [sum(step["tokens"] for step in steps) / sum(map(step_seconds, steps)) for steps in measured]
    steps, first = [step for steps in measured for step in steps], trials[0]
    slower_start = sum(step_seconds(step) - step["tokens"] / rates[0] for step in first.steps)
    return {
        "tokens_per_second": statistics.median(rates),
        "slowest": min(rates),
        "fastest": max(rates),
        "trials": len(trials),
        "memory_bytes": max(step["memory_bytes"] for step in steps),
        "fill": statistics.harmonic_mean([step["fill"] for step in steps]),
        "data_wait": statistics.mean(step["data_wait"] for step in steps) if "data_wait" in steps[0] else None,
        "startup_seconds": statistics.median(trial.startup_seconds for trial in trials),
        "compile_seconds": first.compile_seconds + max(0.0, slower_start),
        "reduced_bytes": first.reduced_bytes,
        "losses": [step["loss"] for step in first.steps if "loss" in step],
    }
