"""A linear layer whose matmuls take 8-bit integers, which much hardware multiplies faster than bf16.

The input is rounded once, and kept in 8 bits for the backward pass. The output's gradient is rounded for each of
its two uses. The master weights, the sums and all other kernels keep their precision.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

OFFSET = 128
TIMED_TOKENS = {"cpu": 128, "cuda": 8192}
TIMED_WIDTH, TIMED_CALLS = 512, 8
MIN_BARE_GAIN = 1.3  # with less, the rounding would take it all
# Only with these units has torch a quick int8 kernel for a long sum along the tokens. A GPU has none.
HAS_AVX512_VNNI = torch.cpu._is_vnni_supported()


def _rounded(values: Tensor, dim: int, bits: int = 8) -> tuple[Tensor, Tensor]:
    """Returns the nearest integers, and the fp32 scales that they stand for. Those along `dim` share one."""
    values, largest = values.float(), 2 ** (bits - 1) - 1
    # Nothing follows the maximum, so that the compiler can round each row while it is in the cache.
    scales = ((values.abs() + 1e-30) * (1 / largest)).amax(dim, keepdim=True)
    return (values * scales.reciprocal()).round().to(torch.int8), scales


@torch.library.custom_op("minimind_ds::int8_product", mutates_args=(), device_types="cpu")
def _onednn_product(left: Tensor, right: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """oneDNN scales and converts each sum as it writes it. Compiled code would convert them one at a time."""
    packed = torch.ops.onednn.qlinear_prepack(right.contiguous(), left.shape)
    unsigned = left.view(torch.uint8) ^ OFFSET  # which adds it. The weights are packed for inputs of that kind
    no_offsets = torch.zeros(len(right), dtype=torch.int64)
    product: Tensor = torch.ops.onednn.qlinear_pointwise(
        unsigned, 1.0, OFFSET, packed, scales.flatten(), no_offsets, None, 1.0, 0, dtype, "none", [], ""
    )
    return product


@_onednn_product.register_fake
def _(left: Tensor, right: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return left.new_empty(left.shape[0], right.shape[0], dtype=dtype)


def _product(left: Tensor, right: Tensor, right_scales: Tensor, dtype: torch.dtype) -> Tensor:
    """`left @ (right * right_scales).T`. Both kernels are fast only if each side lies along the sum."""
    left, right = left.contiguous(), right.contiguous()
    if left.is_cuda:
        return torch._int_mm(left, right.T) * right_scales.T
    return _onednn_product(left, right, right_scales, torch.promote_types(dtype, torch.bfloat16))  # fp16 would overflow


@cache
def _cpu_sums_exactly() -> bool:
    """Without VNNI, a CPU adds each two products in 16 bits, which the largest integers overflow."""
    largest = torch.full((TIMED_WIDTH, TIMED_WIDTH), 127, dtype=torch.int8)
    try:
        sums = _product(largest, largest, torch.ones(TIMED_WIDTH, 1), torch.float32)
    except RuntimeError:  # this build of torch has no such kernel
        return False
    return bool((sums == 127 * 127 * TIMED_WIDTH).all())


def weight_bits(device: torch.device) -> int:
    """How many bits the weights can have on that device. With 7, no sum overflows on any CPU."""
    return 8 if device.type == "cuda" or _cpu_sums_exactly() else 7


class _Int8Linear(torch.autograd.Function):
    """A scale cannot vary along a sum. So in the backward pass, such a scale is moved to the matmul's other side."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bits: int) -> Tensor:
        inputs, input_scales = _rounded(x, 1)  # [tokens, inputs], [tokens, 1]
        weights, weight_scales = _rounded(weight, 1, bits)  # [outputs, inputs], [outputs, 1]
        context.save_for_backward(inputs, input_scales, weights, weight_scales)
        # The copy compiles to nothing. Without it, torch 2.11's compiler gives zero gradients in fp32.
        return (_product(inputs, weights, weight_scales, x.dtype) * input_scales).to(x.dtype, copy=True)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:  # type: ignore[override]
        inputs, input_scales, weights, weight_scales = context.saved_tensors
        gradients, gradient_scales = _rounded(gradient * weight_scales.T, 1)  # [tokens, outputs], [tokens, 1]
        ones = weight_scales.new_ones(weights.shape[1], 1)
        for_x = (_product(gradients, weights.T, ones, gradient.dtype) * gradient_scales).to(gradient.dtype)
        if not context.needs_input_grad[1]:
            return for_x, None, None
        if gradient.is_cuda or not HAS_AVX512_VNNI:
            return for_x, (gradient.T @ (inputs * input_scales).to(gradient.dtype)).float(), None
        # Each output has its own scale here: the gradient of the queries is far smaller than that of the values.
        gradients, output_scales = _rounded(gradient * input_scales, 0)  # [tokens, outputs], [1, outputs]
        return for_x, torch._int_mm(gradients.T, inputs) * output_scales.T, None


def int8_linear(x: Tensor, weight: Tensor, bits: int) -> Tensor:
    """Returns about what `F.linear` does. It is fast only if the compiler fuses its rounding into other kernels."""
    output: Tensor = _Int8Linear.apply(x.flatten(0, -2), weight, bits)
    return output.unflatten(0, x.shape[:-1])


def is_worth_a_trial(dtype: torch.dtype, device: torch.device) -> bool:
    """Times one bare matmul against one in `dtype`, since a trial of the model has to compile it a second time."""
    if weight_bits(device) < 8:  # it has not been shown that fewer cost no loss
        return False
    scales = torch.ones(2 * TIMED_WIDTH, 1, device=device)

    def seconds(multiply: Callable[[Tensor, Tensor], Tensor], kind: torch.dtype) -> float:
        left = torch.ones(TIMED_TOKENS[device.type], TIMED_WIDTH, dtype=kind, device=device)
        right = torch.ones(2 * TIMED_WIDTH, TIMED_WIDTH, dtype=kind, device=device)
        timings = []
        for _ in range(TIMED_CALLS):
            began = time.perf_counter()
            multiply(left, right)[0, 0].item()  # it waits for a GPU
            timings.append(time.perf_counter() - began)
        return min(timings)

    def bare_product(left: Tensor, right: Tensor) -> Tensor:
        # On a GPU, the scales are fused into the next kernel.
        return torch._int_mm(left, right.T) if left.is_cuda else _product(left, right, scales, dtype)

    return MIN_BARE_GAIN * seconds(bare_product, torch.int8) < seconds(F.linear, dtype)
