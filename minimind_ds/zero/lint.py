"""Find what DeepSpeed would silently ignore, crash on, or get wrong in a JSON file.

The keys of DeepSpeed 0.20 are listed here, so that linting need not import it. A key's value is a type (`int` takes 5e8
too), a tuple of choices, a nested section, or `dict` for a section that is left unchecked.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from minimind_ds.errors import InputError, suggestion
from minimind_ds.zero import batch, deepspeed_file
from minimind_ds.zero.deepspeed_file import DeepSpeedFile
from minimind_ds.zero.precision import low_precision_sum_warning, stated_precision


def _all(kind: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), kind)


# The `type` of the two blocks, and the flag's value that it stands for.
OPTIMIZER_TYPES = {"Adam": "adamw", "AdamW": "adamw", "Muon": "muon"}
SCHEDULER_TYPES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
DTYPES = ("fp32", "fp16", "bf16")
_OFFLOAD = {"device": ("none", "cpu", "nvme"), "nvme_path": str, "buffer_count": int, "pin_memory": bool}
_STAGE3 = {
    **_all(int, "prefetch_bucket_size param_persistence_threshold model_persistence_threshold"),
    **_all(int, "max_live_parameters max_reuse_distance module_granularity_threshold"),
    **_all(bool, "gather_16bit_weights_on_model_save use_all_reduce_for_fetch_params allgather_sequential"),
}
_BF16 = _all(
    bool, "enabled immediate_grad_update check_grad_overflow bf16_master_weights_and_grads bf16_optimizer_states"
)

ZERO = {
    "stage": (0, 1, 2, 3),
    **_all(int, "reduce_bucket_size allgather_bucket_size sub_group_size zero_hpz_partition_size"),
    **_all(bool, "contiguous_gradients reduce_scatter use_multi_rank_bucket_allreduce allgather_partitions"),
    **_all(bool, "overlap_comm compute_grad_norm retain_gpu_grad_partition_until_step load_from_fp32_weights"),
    **_all(bool, "elastic_checkpoint cpu_offload_param cpu_offload_use_pin_memory cpu_offload legacy_stage1"),
    **_all(bool, "stage3_gather_fp16_weights_on_model_save ignore_unused_parameters round_robin_gradients"),
    **_all(bool, "parameter_alignment zero_quantized_weights zero_quantized_nontrainable_weights"),
    **_all(bool, "zero_quantized_gradients memory_efficient_linear pipeline_loading_checkpoint"),
    **_all(bool, "override_module_apply log_trace_cache_warnings enable_sanity_checks"),
    "save_muon_momentum_buffer_in_memory": bool,
    **_all(dict, "zenflow reflow leaf_module"),
    **_STAGE3,
    **{f"stage3_{key}": kind for key, kind in _STAGE3.items()},
    "offload_param": {**_OFFLOAD, **_all(int, "buffer_size max_in_cpu")},
    "offload_optimizer": {
        **_OFFLOAD,
        **_all(bool, "pipeline_read pipeline_write fast_init super_offload"),
        **_all(float, "ratio cpuadam_cores_perc"),
    },
}

# Features that would take the batch, the model or the update out of our hands.
UNSUPPORTED_SECTIONS = (
    *("amp", "autotuning", "compile", "compression_training", "curriculum_learning", "data_efficiency"),
    *("elasticity", "expert_parallel", "hybrid_engine", "pipeline", "tensor_parallel", "weight_quantization"),
)
# Sections that we leave out of the engine's config, with what takes their place.
REPLACED_SECTIONS = {
    "activation_checkpointing": "use --gradient-checkpointing",
    "checkpoint": "checkpoints have a format of their own; see --save-every",
    "tensorboard": "use --report-to",
    "wandb": "use --report-to",
    "comet": "use --report-to",
    "csv_monitor": "metrics.jsonl has every step",
}

# They only change when the gradient is divided by the rank count, and ZeRO refuses the first. We leave them out.
SCALING_KEYS = ("prescale_gradients", "gradient_predivide_factor")

SCHEMA: dict[str, Any] = {
    **_all(int, "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps steps_per_print"),
    **_all(float, "gradient_clipping gradient_predivide_factor"),
    **_all(bool, "managed_gradient_accumulation dump_state disable_python_gc disable_allgather prescale_gradients"),
    **_all(bool, "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer wall_clock_breakdown memory_breakdown"),
    **_all(bool, "dataloader_drop_last sparse_gradients use_data_before_expert_parallelism"),
    "vocabulary_size": int,
    **_all(str, "log_level gradient_allreduce_op"),
    **_all(dict, "comms_logger flops_profiler timers aio"),
    **dict.fromkeys((*UNSUPPORTED_SECTIONS, *REPLACED_SECTIONS), dict),
    "communication_data_type": DTYPES,
    "zero_optimization": ZERO,
    "bf16": _BF16,
    "bfloat16": _BF16,
    "fp16": {
        **_all(bool, "enabled auto_cast consecutive_hysteresis fp16_master_weights_and_grads"),
        **_all(int, "initial_scale_power loss_scale_window hysteresis min_loss_scale"),
        "loss_scale": float,
    },
    "torch_autocast": {
        "enabled": bool,
        "dtype": ("bfloat16", "bf16", "torch.bfloat16", "float16", "fp16", "half", "torch.float16"),
        "lower_precision_safe_modules": list,
    },
    "data_types": {"grad_accum_dtype": DTYPES},
    "optimizer": {
        "type": str,
        "legacy_fusion": bool,
        "params": {
            **_all(float, "lr eps weight_decay momentum muon_lr adam_lr"),
            **_all(bool, "torch_adam adam_w_mode bias_correction amsgrad"),
            "betas": list,
        },
    },
    "scheduler": {
        "type": str,
        "params": {
            **_all(float, "warmup_min_lr warmup_max_lr warmup_min_ratio cos_min_ratio"),
            **_all(int, "warmup_num_steps total_num_steps"),
            "warmup_type": ("log", "linear"),
            "last_batch_iteration": (-1,),  # a run goes on by its checkpoint, and not by this
        },
    },
}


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
    except batch.BatchMismatch as mismatch:
        return [Finding("error", mismatch.problem)]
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
    scheduler = file.get("scheduler.type", "")
    is_cosine = scheduler.lower() == "warmupcosinelr"
    for key in ("warmup_min_lr",) if is_cosine else ("warmup_min_ratio", "cos_min_ratio"):
        if file.get(f"scheduler.params.{key}"):
            yield Finding(
                "warning", f"scheduler.params.{key} is no parameter of {scheduler}, so DeepSpeed would refuse it"
            )
    for key in SCALING_KEYS:
        if file.get(key) not in (None, False, 1):
            yield Finding("note", f"{key} has no effect: the loss is already divided by the step's targets")
    if file.stage == 0:
        yield Finding("note", "ZeRO stage 0 runs as stage 1, which gives the same update and skips non-finite steps")
