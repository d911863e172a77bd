"""Lint a DeepSpeed file, then take real steps with it on two CPU ranks, through the launcher."""

from __future__ import annotations

import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from minimind_ds.config.precision import number_format
from minimind_ds.errors import InputError
from minimind_ds.files import read_json, write_json
from minimind_ds.runtime.launch_env import NO_STRAY_MODULES, child_environment, deepspeed_command, run_job
from minimind_ds.zero import batch, deepspeed_file
from minimind_ds.zero.deepspeed_file import DeepSpeedFile
from minimind_ds.zero.lint import Finding, lint, lint_batch
from minimind_ds.zero.precision import stated_precision

RANKS = 2
RESULT = "result.json"
MAX_ROWS = 128
SCALED_MICRO_BATCH, SCALED_ACCUMULATION = 4, 4
# Relative error of the gradient against plain PyTorch in fp32.
TOLERANCE = {"fp32": 1e-5, "bf16": 2e-2, "fp16": 5e-3}
SHOWN_LOG_LINES = 6


@dataclass
class FileCheck:
    """What `check` found of one file."""

    file: str
    findings: list[Finding] = field(default_factory=list)
    gradient_error: float | None = None
    resumed_exactly: bool | None = None
    seconds: float = 0.0

    def passed(self, strict: bool = False) -> bool:
        """With `strict`, a warning fails too."""
        return not any(f.level == "error" or (strict and f.level == "warning") for f in self.findings)


def check_files(names: list[str], ranks: int | None, lint_only: bool, timeout: float) -> list[FileCheck]:
    """A verdict on each file. `timeout` is for one file's steps."""
    verdicts = []
    with tempfile.TemporaryDirectory(prefix="minimind-ds-check-") as scratch:
        to_run: dict[Path, FileCheck] = {}
        for number, name in enumerate(names):
            verdict, values = _lint(name, ranks, lint_only)
            verdicts.append(verdict)
            if values is not None:
                folder = Path(scratch) / str(number)
                write_json(folder / "ds.json", values)
                to_run[folder] = verdict
        _take_steps(to_run, timeout)
    return verdicts


def _lint(name: str, ranks: int | None, lint_only: bool) -> tuple[FileCheck, dict[str, Any] | None]:
    """The verdict so far, and the config to take steps with, if any are to be taken."""
    try:
        file = deepspeed_file.load(name)
    except InputError as error:
        return FileCheck(name, [Finding("error", str(error))]), None
    verdict = FileCheck(name, lint(file))
    if file.path != Path(name).expanduser():
        verdict.findings.append(Finding("note", f"this is {file.path}"))
    if not verdict.passed():
        return verdict, None
    ranks = ranks or batch.implied_ranks(file) or 1
    verdict.findings += lint_batch(file, ranks)
    if lint_only or not verdict.passed():
        return verdict, None
    values, change = scaled_down(file, ranks)
    verdict.findings += [Finding("note", message) for message in (change, _not_exercised(file)) if message]
    return verdict, values


def scaled_down(file: DeepSpeedFile, ranks: int) -> tuple[dict[str, Any], str | None]:
    """The file for two ranks and a moment's work, and what had to change."""
    with suppress(InputError):
        if batch.resolve(file, RANKS).rows_per_step <= MAX_ROWS:
            return file.as_written, None
    size = batch.resolve(file, ranks)
    micro = min(size.micro_batch_size, SCALED_MICRO_BATCH)
    accumulation = min(size.accumulation_steps, SCALED_ACCUMULATION)
    values = file.as_written | dict(zip(batch.KEYS, (micro * accumulation * RANKS, micro, accumulation), strict=True))
    return values, f"ran a scaled-down copy: micro-batch {micro} x accumulation {accumulation} x ranks {RANKS}"


def _not_exercised(file: DeepSpeedFile) -> str:
    parts = ["NCCL", "the CUDA attention kernel", "GPU memory"]
    if stated_precision(file) not in (None, "fp32"):
        parts.append("16-bit GPU kernels (the arithmetic ran on the CPU)")
    if file.offloads_optimizer:
        parts.append("transfers to pinned memory")
    if file.get("zero_optimization.overlap_comm"):
        parts.append("overlapped communication")
    return f"a CPU cannot exercise {', '.join(parts)}"


def _take_steps(to_run: dict[Path, FileCheck], timeout: float) -> None:
    """Starting the ranks takes far longer than a file's steps, so one launch goes through as many files as it can."""
    pending = list(to_run)
    while pending:
        began = time.time()
        problem = _launch(pending, timeout)
        finished = [folder for folder in pending if (folder / RESULT).is_file()]
        # A file is blamed only if it was a launch's first. Else it is tried again, as the first of the next.
        if not finished:
            verdict = to_run[pending.pop(0)]
            verdict.findings.append(Finding("error", problem or "the steps gave no result"))
            verdict.seconds = round(time.time() - began, 1)
        for folder in finished:
            result = read_json(folder / RESULT)
            _judge(result, to_run[folder])
            to_run[folder].seconds = round(result["ended_at"] - began, 1)
            began = result["ended_at"]
            pending.remove(folder)


def _judge(result: dict[str, Any], verdict: FileCheck) -> None:
    verdict.gradient_error, verdict.resumed_exactly = result["gradient_error"], result["resumed_exactly"]
    tolerance = TOLERANCE[number_format(result["precision"])]
    if not result["gradient_error"] < tolerance:
        message = f"the gradient differs from plain PyTorch's by {result['gradient_error']:.2g}, over {tolerance:g}"
        verdict.findings.append(Finding("error", message))
    if not result["resumed_exactly"]:
        verdict.findings.append(Finding("error", "a resumed run ends with other weights than an uninterrupted one"))


def _launch(folders: list[Path], timeout: float) -> str | None:
    command = [
        *deepspeed_command(RANKS),
        "--no_local_rank",
        "--module",
        "minimind_ds.checks.check_worker",
        *map(str, folders),
    ]
    environment = child_environment(DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1", **NO_STRAY_MODULES)
    environment.pop("CUDA_VISIBLE_DEVICES", None)  # the launcher would count its ranks from it

    def files_done() -> int:
        return sum((folder / RESULT).is_file() for folder in folders)

    with tempfile.TemporaryFile("w+", errors="replace") as log:
        status = run_job(command, environment, log, timeout, progress=files_done)
        if status == 0:
            return None
        if status is None:
            return f"no result after {timeout:g} s, which counts as a hang (--timeout allows more)"
        log.seek(0)
        lines = [line.rstrip() for line in log if line.strip() and "[launch.py" not in line]
    return "the steps failed:\n" + "\n".join(lines[-SHOWN_LOG_LINES:])
