"""Lint a DeepSpeed file, then take real steps with it on two CPU ranks, through the launcher."""

from __future__ import annotations

import json
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from minimind_ds.config import batch, deepspeed_file
from minimind_ds.config.deepspeed_file import DeepSpeedFile
from minimind_ds.config.lint import Finding, lint, lint_batch
from minimind_ds.config.precision import number_format, stated_precision
from minimind_ds.errors import InputError
from minimind_ds.launch_env import child_environment, deepspeed_command
from minimind_ds.tools.child_job import run_job

RANKS = 2
MAX_ROWS = 128
SCALED_MICRO_BATCH, SCALED_ACCUMULATION = 4, 4
# Relative error of the gradient against plain PyTorch in fp32.
TOLERANCE = {"fp32": 1e-5, "bf16": 2e-2, "fp16": 5e-3}
SHOWN_LOG_LINES = 6


@dataclass
class Verdict:
    file: str
    findings: list[Finding] = field(default_factory=list)
    gradient_error: float | None = None
    resumed_exactly: bool | None = None
    seconds: float = 0.0

    def passed(self, strict: bool = False) -> bool:
        return not any(f.level == "error" or (strict and f.level == "warning") for f in self.findings)


def check_file(name: str, ranks: int | None, lint_only: bool, timeout: float) -> Verdict:
    verdict, started = Verdict(name), time.monotonic()
    try:
        file = deepspeed_file.load(name)
    except InputError as error:
        return Verdict(name, [Finding("error", str(error))])
    verdict.findings = lint(file)
    if verdict.passed():
        ranks = ranks or batch.implied_ranks(file) or 1
        verdict.findings += lint_batch(file, ranks)
        if verdict.passed() and not lint_only:
            _take_steps(file, ranks, timeout, verdict)
    verdict.seconds = round(time.monotonic() - started, 1)
    return verdict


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


def _take_steps(file: DeepSpeedFile, ranks: int, timeout: float, verdict: Verdict) -> None:
    values, change = scaled_down(file, ranks)
    verdict.findings += [Finding("note", message) for message in (change, _not_exercised(file)) if message]
    with tempfile.TemporaryDirectory(prefix="minimind-ds-check-") as name:
        folder = Path(name)
        (folder / "ds.json").write_text(json.dumps(values))
        if problem := _launch(folder, timeout):
            verdict.findings.append(Finding("error", problem))
            return
        result = json.loads((folder / "result.json").read_text())
    verdict.gradient_error, verdict.resumed_exactly = result["gradient_error"], result["resumed_exactly"]
    tolerance = TOLERANCE[number_format(result["precision"])]
    if not result["gradient_error"] < tolerance:
        message = f"the gradient differs from plain PyTorch's by {result['gradient_error']:.2g}, over {tolerance:g}"
        verdict.findings.append(Finding("error", message))
    if not result["resumed_exactly"]:
        verdict.findings.append(Finding("error", "a resumed run ends with other weights than an uninterrupted one"))


def _launch(folder: Path, timeout: float) -> str | None:
    command = [*deepspeed_command(RANKS), "--module", "minimind_ds.tools.check_worker", str(folder)]
    environment = child_environment(DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1")
    environment.pop("CUDA_VISIBLE_DEVICES", None)  # the launcher would count its ranks from it
    with (folder / "log").open("w+", errors="replace") as log:
        status = run_job(command, environment, log, timeout)
        if status == 0:
            return None
        if status is None:
            return f"no result after {timeout:g} s, which counts as a hang (--timeout allows more)"
        log.seek(0)
        lines = [line.rstrip() for line in log if line.strip() and "[launch.py" not in line]
    return "the steps failed:\n" + "\n".join(lines[-SHOWN_LOG_LINES:])
