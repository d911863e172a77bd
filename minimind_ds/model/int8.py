"""A linear layer whose matmuls take 8-bit integers, which much hardware multiplies faster than bf16.

The input and the weight are rounded once, and kept in 8 bits for the backward pass. The output's gradient is rounded
for each of its two uses. The master weights, the sums and all other kernels keep their precision.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

LARGEST = 127
TIMED_TOKENS = {"cpu": 128, "cuda": 8192}
TIMED_WIDTH, TIMED_CALLS = 512, 8
MIN_BARE_GAIN = 1.3  # with less, the rounding would take it all


def _rounded(values: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Returns the nearest integers, and the fp32 scales that they stand for. Those along `dim` share one."""
    values = values.float()
    # Nothing follows the maximum, so that the compiler can round each row while it is in the cache.
    scales = ((values.abs() + 1e-30) * (1 / LARGEST)).amax(dim, keepdim=True)
    return (values * scales.reciprocal()).round().to(torch.int8), scales


def _product(left: Tensor, right: Tensor) -> Tensor:
    """On a GPU the operator is fast only if both sides lie along the dimension that is summed."""
    if left.is_cuda:
        left, right = left.contiguous(), right.T.contiguous().T
    return torch._int_mm(left, right)


def _narrowed(scaled_sums: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts them from fp32, in the way that compiles best."""
    if not scaled_sums.is_cuda:
        # This view parts the cast from the scaling. Else the compiler would convert the sums to floats one at a time.
        scaled_sums = scaled_sums.as_strided(scaled_sums.shape, scaled_sums.stride())
    # The copy compiles to nothing. Without it, torch 2.11's compiler gives zero gradients in fp32.
    return scaled_sums.to(dtype, copy=True)


class _Int8Linear(torch.autograd.Function):
    """A scale cannot vary along a sum. So in the backward pass, such a scale is moved to the matmul's other side."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        inputs, input_scales = _rounded(x, 1)  # [tokens, inputs], [tokens, 1]
        weights, weight_scales = _rounded(weight, 1)  # [outputs, inputs], [outputs, 1]
        context.save_for_backward(inputs, input_scales, weights, weight_scales)
        return _narrowed(_product(inputs, weights.T) * input_scales * weight_scales.T, x.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:  # type: ignore[override]
        inputs, input_scales, weights, weight_scales = context.saved_tensors
        gradients, gradient_scales = _rounded(gradient * weight_scales.T, 1)  # [tokens, outputs], [tokens, 1]
        for_x = _narrowed(_product(gradients, weights) * gradient_scales, gradient.dtype)
        if not context.needs_input_grad[1]:
            return for_x, None
        if gradient.is_cuda:  # its int8 kernel cannot share so long a sum among its cores, and is far slower
            return for_x, (gradient.T @ (inputs * input_scales).to(gradient.dtype)).float()
        # Each output has its own scale here: the gradient of the queries is far smaller than that of the values.
        gradients, output_scales = _rounded(gradient * input_scales, 0)  # [tokens, outputs], [1, outputs]
        return for_x, _product(gradients.T, inputs) * output_scales.T


def int8_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Returns about what `F.linear` does. It is fast only if the compiler fuses its rounding into other kernels."""
    output: Tensor = _Int8Linear.apply(x.flatten(0, -2), weight)
    return output.unflatten(0, x.shape[:-1])


def is_faster_than(dtype: torch.dtype, device: torch.device) -> bool:
    """Times one bare matmul. Without the units for int8 it is so slow that trying the model would take minutes."""

    def seconds(multiply: Callable[[Tensor, Tensor], Tensor], kind: torch.dtype) -> float:
        left = torch.ones(TIMED_TOKENS[device.type], TIMED_WIDTH, dtype=kind, device=device)
        right = torch.ones(2 * TIMED_WIDTH, TIMED_WIDTH, dtype=kind, device=device).T
        timings = []
        for _ in range(TIMED_CALLS):
            began = time.perf_counter()
            multiply(left, right)[0, 0].item()  # it waits for a GPU
            timings.append(time.perf_counter() - began)
        return min(timings)

    return MIN_BARE_GAIN * seconds(_product, torch.int8) < seconds(torch.mm, dtype)
