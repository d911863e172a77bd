"""The config that `deepspeed.initialize` receives: the user's file with every choice made."""

from __future__ import annotations

import copy
from typing import Any

from minimind_ds.config.batch import BatchSize
from minimind_ds.config.precision import Precision, has_fp32_weights
from minimind_ds.zero import batch
from minimind_ds.zero.deepspeed_file import DeepSpeedFile
from minimind_ds.zero.lint import REPLACED_SECTIONS, SCALING_KEYS, UNSUPPORTED_SECTIONS

DECIDED_HERE = (*batch.KEYS, "optimizer", "scheduler", "fp16", "bf16", "bfloat16", "torch_autocast", "data_types")
MAX_BUCKET_ELEMENTS = 2**25


def effective_stage(file: DeepSpeedFile, precision: Precision) -> int:
    """The ZeRO stage that runs, which may be higher than the file's."""
    # With 16-bit weights, stage 1 swaps in an optimizer that applies non-finite steps or sums in 16 bits.
    return max(file.stage, 1 if has_fp32_weights(precision) else 2)


def why_no_exchange(file: DeepSpeedFile, precision: Precision) -> str | None:
    """What makes ranks use DeepSpeed's own collectives, with no overlap and no compression. None if nothing does."""
    if file.stage == 3:
        return "ZeRO stage 3"
    if file.offloads_optimizer:
        return "offload"
    return None if has_fp32_weights(precision) else "fp16" if precision == "fp16" else "the file's bf16 section"


def build(
    file: DeepSpeedFile, size: BatchSize, precision: Precision, gradient_clipping: float, parameters: int
) -> dict[str, Any]:
    """The config for a model with that many `parameters`."""
    left_out = (*DECIDED_HERE, *REPLACED_SECTIONS, *UNSUPPORTED_SECTIONS, *SCALING_KEYS, "sparse_gradients")
    config = {key: copy.deepcopy(value) for key, value in file.values.items() if key not in left_out}
    config |= {
        "train_micro_batch_size_per_gpu": size.micro_batch_size,
        "gradient_accumulation_steps": size.accumulation_steps,
        "gradient_clipping": gradient_clipping,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        # This timer synchronises the device on every forward pass.
        "timers": {"throughput": {"enabled": False}},
    }
    config |= _precision_sections(file, precision)
    zero = config.setdefault("zero_optimization", {})
    zero["stage"] = effective_stage(file, precision)
    zero.setdefault("overlap_comm", False)
    if not why_no_exchange(file, precision):  # the shards are laid out for our own exchange, which always overlaps
        zero |= {key: False for key in ("round_robin_gradients", "parameter_alignment", "overlap_comm") if key in zero}
    for key in ("reduce_bucket_size", "allgather_bucket_size"):
        # Buckets are allocated whole, and DeepSpeed's default is 5e8 elements for any model. It wants an even size.
        zero[key] = min(int(zero.get(key, MAX_BUCKET_ELEMENTS)), parameters + parameters % 2)
    return config


def _precision_sections(file: DeepSpeedFile, precision: Precision) -> dict[str, Any]:
    if precision == "fp32":
        return {}
    if precision == "bf16":
        reduced_in_bf16 = file.get("torch_autocast.lower_precision_safe_modules", [])
        return {
            "torch_autocast": {"enabled": True, "dtype": "bfloat16", "lower_precision_safe_modules": reduced_in_bf16}
        }
    data_types = {"grad_accum_dtype": file.get("data_types.grad_accum_dtype", "fp32")}
    if precision == "fp16":
        return {"fp16": {**file.get("fp16", {}), "enabled": True, "auto_cast": False}, "data_types": data_types}
    return {"bf16": {"enabled": True, "check_grad_overflow": True}, "data_types": data_types}
