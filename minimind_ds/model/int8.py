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

from minimind_ds.model.stored import stored

LARGEST = 127
TIMED_TOKENS, TIMED_WIDTH, TIMED_CALLS = 8192, 512, 8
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
    """Casts them from fp32. In one step with that, a CPU's compiled code would convert the integers one at a time."""
    # The copy compiles to nothing. Without it, torch 2.11's compiler gives zero gradients in fp32.
    return stored(scaled_sums).to(dtype, copy=True)


class _Int8Linear(torch.autograd.Function):
    """A scale cannot vary along a sum. So in the backward pass, such a scale is moved to the matmul's other side."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        # Stored, since the rounding reads it twice.
        inputs, input_scales = _rounded(stored(x), 1)  # [tokens, inputs], [tokens, 1]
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


def lacks_vnni(device: torch.device) -> bool:
    """Whether it is a CPU on which torch multiplies 8-bit integers with a slow, plain loop."""
    return device.type == "cpu" and not torch.cpu._is_vnni_supported()


def is_faster_than(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether a bare matmul is. Only then is a trial of the model worth its second compilation."""
    if device.type == "cpu":  # a timing this short would often be wrong on a shared machine
        return not lacks_vnni(device)

    def seconds(multiply: Callable[[Tensor, Tensor], Tensor], kind: torch.dtype) -> float:
        left = torch.ones(TIMED_TOKENS, TIMED_WIDTH, dtype=kind, device=device)
        right = torch.ones(2 * TIMED_WIDTH, TIMED_WIDTH, dtype=kind, device=device).T
        timings = []
        for _ in range(TIMED_CALLS):
            began = time.perf_counter()
            multiply(left, right)[0, 0].item()  # it waits for the GPU
            timings.append(time.perf_counter() - began)
        return min(timings)

    return MIN_BARE_GAIN * seconds(_product, torch.int8) < seconds(torch.mm, dtype)
