"""A hint for torch's compiler, which on a CPU sometimes fuses more than is good for it."""

from __future__ import annotations

from torch import Tensor


def stored(tensor: Tensor) -> Tensor:
    """Returns the same values. On a CPU, compiled code then computes them in a step of their own."""
    # A view by strides needs a buffer to look into, so the compiler cannot copy the formula into each use.
    return tensor if tensor.is_cuda else tensor.as_strided(tensor.shape, tensor.stride())
