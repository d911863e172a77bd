"""Blocks of fp32 values to the form in which they travel, and back."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from minimind_ds.config.compression import BLOCK, SCALE_BITS

# By the bits: the distance between levels that loses least of normal values of variance 1 (Max, 1960).
SPACINGS = {2: 0.996, 4: 0.335, 8: 0.0308}
FLOATS = {32: torch.float32, 16: torch.bfloat16}
TINY = torch.finfo(torch.float32).tiny


@functools.cache
def _rotation(device: torch.device, dtype: torch.dtype) -> Tensor:
    """A Hadamard matrix with fixed signs on its rows. It spreads an outlier over its whole block."""
    matrix = torch.ones(1, 1)
    while len(matrix) < BLOCK:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    signs = torch.tensor([1.0 if pow(row + 1, 33, 67) == 1 else -1.0 for row in range(BLOCK)])  # they look random
    return (signs[:, None] * matrix).to(device, dtype)


def encode(values: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    """[blocks, BLOCK] to one row for each block. A block that is not finite stays so. `dtype` is that of the matmul.

    Below 16 bits a block is rotated, which makes its values nearly normal, and then rounded to evenly spaced levels.
    Its scale is chosen so that the rounding error is orthogonal to the block. So the error adds noise and no bias,
    and averages out over nodes and steps as the gradient's own noise does (Vargaftik et al., 2022).
    """
    if bits in FLOATS:
        return values.to(FLOATS[bits])
    with torch.autocast(values.device.type, enabled=False):
        rotated = (values.to(dtype) @ _rotation(values.device, dtype)).float()
    norms = torch.linalg.vector_norm(values, dim=1, keepdim=True)  # which is also the rotated values' RMS
    highest = 2**bits - 1
    codes = (rotated / (norms * SPACINGS[bits]).clamp_min(TINY)).add_(highest / 2).round_().clamp_(0, highest)
    overlap = (codes - highest / 2).mul_(rotated).sum(1, keepdim=True)
    scales = (norms.square() / overlap.clamp_min(TINY)).bfloat16()
    first, *others = codes.chunk(8 // bits, dim=1)
    for place, other in enumerate(others, 1):
        first = first.add(other, alpha=1 << bits * place)
    return torch.cat([first.to(torch.uint8), scales.view(torch.uint8)], dim=1)


def decode(rows: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    """The reverse. Up to 4 bits, even bf16 holds every sum in it exactly, so all machines get the very same values."""
    if bits in FLOATS:
        return rows.float()
    packed, scales = rows[:, : -SCALE_BITS // 8], rows[:, -SCALE_BITS // 8 :].contiguous().view(torch.bfloat16)
    parts = [packed.float()]  # a CPU is far quicker at this in floats than with shifts of bytes
    while len(parts) < 8 // bits:
        parts.append((parts[-1] / 2**bits).floor_())
        parts[-2].sub_(parts[-1], alpha=2**bits)
    codes = torch.cat(parts, dim=1).sub_((2**bits - 1) / 2).to(dtype)
    with torch.autocast(rows.device.type, enabled=False):
        return (codes @ _rotation(rows.device, dtype).T).float().mul_(scales.float())
