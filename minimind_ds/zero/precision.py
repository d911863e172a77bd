"""Which arithmetic a run uses, from the flag, the JSON and what the device has."""

from __future__ import annotations

from collections.abc import Collection

from minimind_ds.config.precision import Precision, has_fp32_weights, number_format
from minimind_ds.config.settings import PrecisionFlag
from minimind_ds.zero.deepspeed_file import DeepSpeedFile

MAX_LOW_PRECISION_SUM = 64


def stated_precision(file: DeepSpeedFile) -> Precision | None:
    """What the file asks for, if it says."""
    if file.get("fp16.enabled"):
        return "fp16"
    if file.get("bf16.enabled") or file.get("bfloat16.enabled"):
        return "bf16-weights"
    if file.get("torch_autocast.enabled"):
        return "bf16" if "bf" in file.get("torch_autocast.dtype", "bf16") else "fp16"
    sections = [name for name in ("fp16", "bf16", "bfloat16", "torch_autocast") if name in file.values]
    return "fp32" if sections and all(file.get(f"{name}.enabled") is False for name in sections) else None


def asks_for_fp32(flag: PrecisionFlag | None, file: DeepSpeedFile) -> bool:
    """Such a run stays exact. One that has fp32 only for lack of 16-bit units may take fewer bits to gain speed."""
    return (flag or stated_precision(file)) == "fp32"


def choose(
    flag: PrecisionFlag | None, file: DeepSpeedFile | None, native: Collection[str], can_emulate: bool
) -> tuple[Precision, str | None]:
    """The precision, and a notice if it needs one. `native` lists the 16-bit formats that the hardware has."""
    best: Precision = "bf16" if "bf16" in native else "fp16" if "fp16" in native else "fp32"
    wanted = flag or (stated_precision(file) if file else None) or "auto"
    if wanted == "auto":
        return best, None
    lacking = number_format(wanted)
    if wanted == "fp32" or lacking in native:
        return wanted, None
    if flag and can_emulate:
        return wanted, f"this device has no {lacking} units: --precision {flag} is emulated, and far slower than fp32"
    return best, f"this device has no {lacking} units: using {best}"


def low_precision_sum_warning(file: DeepSpeedFile, precision: Precision | None, accumulation: int) -> str | None:
    """Returns a warning for a file that sums many micro-batches in 16 bits."""
    if precision is None or has_fp32_weights(precision) or accumulation <= MAX_LOW_PRECISION_SUM:
        return None
    if file.get("data_types.grad_accum_dtype", "fp32") == "fp32":
        return None
    return (
        f"{accumulation} micro-batches are summed in 16 bits, which loses small terms above "
        f'{MAX_LOW_PRECISION_SUM}; set data_types.grad_accum_dtype to "fp32"'
    )
