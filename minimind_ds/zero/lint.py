"""Find what DeepSpeed would silently ignore, crash on, or get wrong in a JSON file."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from minimind_ds.errors import InputError, suggestion
from minimind_ds.zero import batch, deepspeed_file
from minimind_ds.zero.deepspeed_file import DeepSpeedFile
from minimind_ds.zero.deepspeed_keys import (
    OPTIMIZER_TYPES,
    REPLACED_SECTIONS,
    SCALING_KEYS,
    SCHEDULER_TYPES,
    SCHEMA,
    UNSUPPORTED_SECTIONS,
)
from minimind_ds.zero.precision import low_precision_sum_warning, stated_precision

KIND_NAMES = {
    bool: "true or false",
    int: "a whole number, 0 or more",
    float: "a number, 0 or more",
    str: "a string",
    list: "a list",
    dict: "an object",
}
INEXACT_ZERO_KEYS = ("zenflow", "reflow", "zero_quantized_weights", "zero_quantized_gradients")
UNSUPPORTED_VALUES = {
    "managed_gradient_accumulation": (False, "the step sets its own accumulation boundary"),
    "sparse_gradients": (True, "ZeRO has no sparse gradients"),
    "gradient_allreduce_op": ("sum", "the loss is weighted for averaged gradients"),
    "zero_optimization.compute_grad_norm": (False, "clipping and the guards need the gradient norm"),
    "zero_optimization.offload_optimizer.device": ("nvme", 'models of this size fit in RAM; use "cpu"'),
    "zero_optimization.offload_param.device": ("nvme", 'models of this size fit in RAM; use "cpu"'),
    "zero_optimization.offload_optimizer.super_offload": (True, "it needs DeepSpeed's own optimizer"),
    "fp16.fp16_master_weights_and_grads": (True, "checkpoints hold fp32 weights"),
    "bf16.bf16_master_weights_and_grads": (True, "checkpoints hold fp32 weights"),
    "bf16.bf16_optimizer_states": (True, "checkpoints hold fp32 optimizer state"),
    "optimizer.params.amsgrad": (True, "the optimizer is plain AdamW or Muon"),
    "optimizer.params.bias_correction": (False, "AdamW always corrects its bias here"),
}


@dataclass(frozen=True)
class Finding:
    """One thing to say of a config."""

    level: Literal["error", "warning", "note"]
    message: str


def lint(file: DeepSpeedFile) -> list[Finding]:
    """Everything but the batch arithmetic, which needs a rank count."""
    findings = [Finding("error", f"{key} is given twice; keep one") for key in file.duplicate_keys]
    findings += _unknown_blocks(file) or _check_section(file.as_written, SCHEMA, "")
    if findings:
        return findings  # the rules below trust the types
    return [*_unsupported(file), *_ranges(file), *_combinations(file)]


def load_checked(name: str) -> tuple[DeepSpeedFile, list[Finding]]:
    """The file with its warnings and notes. Errors are raised."""
    file = deepspeed_file.load(name)
    findings = lint(file)
    if errors := [finding.message for finding in findings if finding.level == "error"]:
        raise InputError(f"{file.path}: " + "\n  ".join(errors))
    return file, findings


def lint_batch(file: DeepSpeedFile, ranks: int) -> list[Finding]:
    """The batch arithmetic for `ranks`."""
    try:
        size = batch.resolve(file, ranks)
    except InputError as error:
        return [Finding("error", str(error).removeprefix(f"{file.path}: "))]
    findings = [Finding("note", size.describe())]
    if warning := low_precision_sum_warning(file, stated_precision(file), size.accumulation_steps):
        findings.append(Finding("warning", warning))
    return findings


def _fits(value: Any, kind: Any) -> bool:
    if isinstance(kind, tuple):
        return value in kind and not isinstance(value, bool)
    if kind in (int, float):
        is_number = isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf
        return is_number and (kind is float or value == int(value))
    return isinstance(value, dict if isinstance(kind, dict) else kind)


def _check_section(values: dict[str, Any], schema: dict[str, Any], prefix: str) -> Iterator[Finding]:
    for key, value in values.items():
        kind = schema.get(key)
        if kind is None:
            yield Finding("error", f"unknown key {prefix}{key}{_where_it_belongs(key) or suggestion(key, schema)}")
        elif value in ("auto", None):
            continue
        elif not _fits(value, kind):
            if isinstance(kind, tuple):
                expected = "one of " + ", ".join(map(json.dumps, kind))
            else:
                expected = KIND_NAMES[dict if isinstance(kind, dict) else kind]
            yield Finding("error", f"{prefix}{key} must be {expected}, not {json.dumps(value)[:60]}")
        elif isinstance(kind, dict):
            yield from _check_section(value, kind, f"{prefix}{key}.")


def _where_it_belongs(key: str) -> str:
    if key in SCHEMA:
        return "; it belongs at the top level"
    homes = [name for name, section in SCHEMA.items() if isinstance(section, dict) and key in section]
    return f"; it belongs in {homes[0]}" if len(homes) == 1 else ""


def _unknown_blocks(file: DeepSpeedFile) -> list[Finding]:
    return [
        Finding("error", f"{block} {name} is not supported; use one of {', '.join(known)}, or remove the block")
        for block, known in (("optimizer", OPTIMIZER_TYPES), ("scheduler", SCHEDULER_TYPES))
        if isinstance(name := file.get(f"{block}.type"), str) and name.lower() not in map(str.lower, known)
    ]


def _unsupported(file: DeepSpeedFile) -> Iterator[Finding]:
    for section in UNSUPPORTED_SECTIONS:
        if file.get(section) and file.get(f"{section}.enabled") is not False:
            yield Finding("error", f"{section} is not supported; remove the section")
    for key in INEXACT_ZERO_KEYS:
        if file.get(f"zero_optimization.{key}") not in (None, False):
            yield Finding("error", f"zero_optimization.{key} changes the update and is not supported; remove it")
    for key, (value, reason) in UNSUPPORTED_VALUES.items():
        if file.get(key) == value:
            yield Finding("error", f"{key}: {json.dumps(value)} is not supported: {reason}")
    if file.get("zero_optimization.offload_optimizer.ratio", 1) != 1:
        yield Finding("error", "zero_optimization.offload_optimizer.ratio must be 1: offload is all or nothing here")
    for section, replacement in REPLACED_SECTIONS.items():
        if file.get(section) and file.get(f"{section}.enabled") is not False:
            yield Finding("warning", f"{section} has no effect: {replacement}")


def _ranges(file: DeepSpeedFile) -> Iterator[Finding]:
    rates = [f"optimizer.params.{key}" for key in ("lr", "muon_lr", "adam_lr")]
    lengths = [f"scheduler.params.{key}" for key in ("warmup_max_lr", "total_num_steps")]
    buckets = [f"zero_optimization.{key}_bucket_size" for key in ("reduce", "allgather")]
    for key in (*batch.KEYS, *rates, *lengths, *buckets, "fp16.loss_scale_window", "fp16.min_loss_scale"):
        if file.get(key) == 0:
            yield Finding("error", f"{key} must be above 0")
    betas = file.get("optimizer.params.betas", [0, 0])
    if len(betas) != 2 or not all(_fits(beta, float) and beta < 1 for beta in betas):
        yield Finding("error", "optimizer.params.betas must be two numbers from 0 to below 1")
    if file.get("optimizer.params.momentum", 0) >= 1:
        yield Finding("error", "optimizer.params.momentum must be below 1")


def _combinations(file: DeepSpeedFile) -> Iterator[Finding]:
    enabled = [name for name in ("fp16", "bf16", "bfloat16", "torch_autocast") if file.get(f"{name}.enabled")]
    if len(enabled) > 1:
        yield Finding("error", f"{' and '.join(enabled)} are enabled together; keep one")
    if enabled == ["torch_autocast"] and stated_precision(file) == "fp16":
        yield Finding("error", "torch_autocast with fp16 clips scaled gradients under ZeRO; use the fp16 section")
    if file.get("zero_optimization.offload_param.device") == "cpu" and file.stage != 3:
        yield Finding("warning", "zero_optimization.offload_param has no effect below stage 3")
    if file.get("zero_optimization.overlap_comm"):
        yield Finding("warning", "zero_optimization.overlap_comm has been reported to give NaN; set it to false")
    if file.get("gradient_clipping") == 0:
        yield Finding("warning", "gradient_clipping is 0, so one bad batch can wreck the run; 1.0 is usual")
    if enabled == ["fp16"] and file.get("fp16.loss_scale"):
        yield Finding("warning", "a fixed fp16.loss_scale cannot back off after an overflow; 0 makes it dynamic")
    if file.get("optimizer.params.adam_w_mode") is False and file.get("optimizer.params.weight_decay"):
        yield Finding("warning", "optimizer.params.adam_w_mode is false, but weight decay is always decoupled here")
    for key, ours in (("warmup_type", "linear"), ("warmup_min_lr", 0), ("warmup_min_ratio", 0)):
        if file.get(f"scheduler.params.{key}", ours) != ours:
            yield Finding("warning", f"scheduler.params.{key} has no effect: the warm-up is linear from 0")
    for key in SCALING_KEYS:
        if file.get(key) not in (None, False, 1):
            yield Finding("note", f"{key} has no effect: the loss is already divided by the step's targets")
    if file.stage == 0:
        yield Finding("note", "ZeRO stage 0 runs as stage 1, which gives the same update and skips non-finite steps")
