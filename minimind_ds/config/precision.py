"""The kinds of arithmetic that a model computes in."""

from __future__ import annotations

from typing import Literal

# bf16 is autocast over fp32 weights. bf16-weights and fp16 are DeepSpeed's sections, with fp32 masters.
Precision = Literal["fp32", "bf16", "bf16-weights", "fp16"]


def number_format(precision: Precision) -> str:
    """fp32, bf16 or fp16."""
    return precision.removesuffix("-weights")


def has_fp32_weights(precision: Precision) -> bool:
    """Whether the model keeps its weights, and so sums their gradients, in fp32."""
    return precision in ("fp32", "bf16")
