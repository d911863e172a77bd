"""Causal attention that stays inside each document: a plain kernel, one for the CPU and one for CUDA.

A kernel takes queries [rows, length, heads, dim], keys and values [rows, length, kv_heads, dim], and the
document structure. It returns the queries' shape.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

QUERY_BLOCK = 128
MAX_QUERY_BLOCKS = 4


class Structure(NamedTuple):
    starts: Tensor  # [rows, length]: the column at which each position's document starts
    boundaries: Tensor | None  # where documents start in the flattened rows, then the total


Kernel = Callable[[Tensor, Tensor, Tensor, Structure], Tensor]


def structure_of(positions: Tensor, boundaries: Tensor | None = None) -> Structure:
    return Structure(torch.arange(positions.shape[1], device=positions.device) - positions, boundaries)


def _visible(starts: Tensor, first: int, end: int) -> Tensor:
    """[rows, end - first, end]: which keys the queries in columns first to end may see."""
    columns = torch.arange(end, device=starts.device)
    return (columns <= columns[first:, None]) & (columns >= starts[:, first:end, None])


def plain(queries: Tensor, keys: Tensor, values: Tensor, structure: Structure) -> Tensor:
    group = queries.shape[2] // keys.shape[2]
    # Repeated rather than passed with enable_gqa, which with a mask leaves CUDA only its slowest backend.
    keys, values = (tensor.repeat_interleave(group, dim=2).transpose(1, 2) for tensor in (keys, values))
    mask = _visible(structure.starts, 0, queries.shape[1])[:, None]
    return F.scaled_dot_product_attention(queries.transpose(1, 2), keys, values, mask).transpose(1, 2)


def matmul(queries: Tensor, keys: Tensor, values: Tensor, structure: Structure) -> Tensor:
    """Batched matmuls with each query group folded into the rows. Blocks of queries skip the keys after them."""
    rows, length, heads, dim = queries.shape
    kv_heads = keys.shape[2]
    grouped = (queries * dim**-0.5).view(rows, length, kv_heads, -1, dim).transpose(1, 2)
    keys, values = keys.transpose(1, 2).contiguous(), values.transpose(1, 2).contiguous()
    blocks = MAX_QUERY_BLOCKS if length >= MAX_QUERY_BLOCKS * QUERY_BLOCK else 1
    outputs = []
    for block in range(blocks):
        first, end = length * block // blocks, length * (block + 1) // blocks
        scores = grouped[:, :, first:end].flatten(2, 3) @ keys[:, :, :end].transpose(2, 3)
        hidden = ~_visible(structure.starts, first, end)[:, None, :, None]
        # Softmax sums in fp32 by itself. Widening the scores first would keep an fp32 copy for the backward pass.
        weights = scores.view(rows, kv_heads, end - first, -1, end).masked_fill(hidden, -torch.inf).softmax(-1)
        mixed = weights.flatten(2, 3) @ values[:, :, :end]
        outputs.append(mixed.view(rows, kv_heads, end - first, -1, dim).transpose(1, 2))
    return torch.cat(outputs, dim=1).reshape(rows, length, heads, dim)


def varlen(queries: Tensor, keys: Tensor, values: Tensor, structure: Structure) -> Tensor:
    """FlashAttention over the documents themselves. CUDA only, in 16 bits."""
    from torch.nn.attention.varlen import varlen_attn

    boundaries, length = structure.boundaries, queries.shape[1]
    if boundaries is None:
        return plain(queries, keys, values, structure)
    group = queries.shape[2] // keys.shape[2]
    # torch 2.11 has no enable_gqa here.
    keys, values = (tensor.flatten(0, 1).repeat_interleave(group, dim=1) for tensor in (keys, values))
    mixed = varlen_attn(
        queries.flatten(0, 1), keys, values, boundaries, boundaries, length, length, window_size=(-1, 0)
    )
    assert isinstance(mixed, Tensor)
    return mixed.view(queries.shape)


def disagreement(
    kernel: Kernel, device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, dim: int
) -> float:
    """The largest relative error against the plain kernel in fp32, over the output and the three gradients."""
    lengths = [1, 200, 45, 266]
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    boundaries = torch.tensor([0, *lengths, 0, 0]).cumsum(0).int()
    structure = structure_of(positions.to(device), boundaries.to(device))
    generator = torch.Generator().manual_seed(0)
    *inputs, upstream = (
        torch.randn(1, sum(lengths), count, dim, generator=generator).to(device, dtype)
        for count in (heads, kv_heads, kv_heads, heads)
    )

    def results(run: Kernel, kind: torch.dtype) -> list[Tensor]:
        queries, keys, values = leaves = [tensor.detach().to(kind).requires_grad_() for tensor in inputs]
        output = run(queries, keys, values, structure)
        return [output.detach(), *torch.autograd.grad(output, leaves, upstream.to(kind))]

    pairs = zip(results(kernel, dtype), results(plain, torch.float32), strict=True)
    return float(torch.stack([(got.float() - wanted).norm() / wanted.norm() for got, wanted in pairs]).max())


def checked(
    kernel: Kernel, device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, dim: int
) -> tuple[Kernel, str | None]:
    """`kernel` if it runs and agrees with the plain one; else the plain one, and why."""
    try:
        error = disagreement(kernel, device, dtype, heads, kv_heads, dim)
    except Exception as failure:  # whatever stops a fast kernel, the plain one still works
        problem = f"failed ({type(failure).__name__}: {str(failure)[:200]})"
    else:
        if error < (1e-4 if dtype == torch.float32 else 3e-2):
            return kernel, None
        problem = f"disagrees with the plain one (relative error {error:.2g})"
    return plain, f"the {kernel.__name__} attention kernel {problem}; using the plain kernel"


def fastest(device: torch.device, dtype: torch.dtype, compiled: bool) -> Kernel:
    if device.type == "cuda":
        return varlen if dtype != torch.float32 and torch.cuda.get_device_capability(device)[0] >= 8 else plain
    return matmul if compiled else plain
