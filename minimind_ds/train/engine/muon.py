"""Muon's update for a stack of matrices (Jordan et al., 2024): their momentum, made nearly orthogonal."""

from __future__ import annotations

import torch
from torch import Tensor

# Each round applies x -> ax + bx^3 + cx^5 to the singular values. As in Polar Express (Amsel et al., 2025), each has
# the polynomial that is nearest to 1 on what the round before leaves. Together they take 0.004 to 1 into 0.8 to 1.2.
# Each is fitted only down to a tenth of its range: steeper ones would magnify the rounding of 16 bits.
ROUNDS = ((7.4473, -17.7348, 11.9505), (3.6298, -2.2268, 0.3866), (3.2908, -2.1894, 0.4122), (2.466, -1.7599, 0.404))
# On random matrices, bf16 differs from fp32 by 0.02 and fp16 by 0.003.
MAX_RELATIVE_ERROR = 0.1
STRIP_ROWS = 128
Round = tuple[float, float, float]


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Push the singular values of each matrix in [count, rows, columns] towards 1, with matmuls in `dtype`."""
    # Normalised first, in fp32: a raw gradient may be too small for fp16.
    norms = matrices.norm(dim=(-2, -1), keepdim=True).clamp_min(1e-12)
    x = torch.div(matrices, norms, out=torch.empty_like(matrices, dtype=dtype))

    gram = _gram(x)
    # The Gram matrix's norm bounds the largest singular value more tightly, which lifts the small ones for free.
    bounds = gram.norm(dim=(-2, -1), keepdim=True).clamp_min(1e-4)
    x, gram = x.mul_(bounds.rsqrt()), gram.div_(bounds)
    if dtype == torch.float32:  # in 16 bits the Gram matrix is too coarse to go on from
        x = _two_rounds(x, gram, *ROUNDS[:2])
        return _two_rounds(x, _gram(x), *ROUNDS[2:])
    for number, coefficients in enumerate(ROUNDS):
        x = _one_round(x, _gram(x) if number else gram, coefficients)
    return x


def _on_the_short_side(x: Tensor, factor: Tensor) -> tuple[Tensor, Tensor]:
    """The order in which to multiply them. Transposing a tall `x` in place of this would cost a slow copy."""
    return (x, factor) if x.shape[1] > x.shape[2] else (factor, x)


def _gram(x: Tensor) -> Tensor:
    """[count, short side, short side]"""
    return _symmetric_product(*reversed(_on_the_short_side(x, x.mT)))


def _one_round(x: Tensor, gram: Tensor, coefficients: Round) -> Tensor:
    a, b, c = coefficients
    polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)  # b gram + c gram^2
    return torch.baddbmm(x, *_on_the_short_side(x, polynomial), beta=a)  # a x + polynomial x


def _two_rounds(x: Tensor, gram: Tensor, first: Round, second: Round) -> Tensor:
    """A round multiplies x by a polynomial P of its Gram matrix G, and the next Gram matrix is P G P.

    So two rounds need x only once. All the other factors are small, symmetric and commute.
    """

    def polynomial(of: Tensor, coefficients: Round) -> Tensor:
        a, b, c = coefficients
        result = _symmetric_product(of, of).mul_(c).add_(of, alpha=b)
        result.diagonal(dim1=1, dim2=2).add_(a)
        return result

    factor = polynomial(gram, first)
    next_gram = _symmetric_product(factor, _symmetric_product(factor, gram))
    return torch.bmm(*_on_the_short_side(x, _symmetric_product(polynomial(next_gram, second), factor)))


def _symmetric_product(left: Tensor, right: Tensor) -> Tensor:
    """A product that is known to be symmetric. A CPU computes its upper half in strips; a GPU prefers one launch."""
    size = left.shape[1]
    if left.is_cuda or left.dtype != torch.float32 or size <= STRIP_ROWS:
        return left @ right
    product = left.new_empty(len(left), size, size)
    for first in range(0, size, STRIP_ROWS):
        end = first + STRIP_ROWS
        strip = left[:, first:end] @ right[:, :, first:]
        product[:, first:end, first:] = strip
        product[:, end:, first:end] = strip[:, :, STRIP_ROWS:].mT
    return product


def relative_error(device: torch.device, dtype: torch.dtype) -> float:
    """How far `orthogonalise` on this device is from the CPU's in fp32."""
    matrices = torch.randn(2, 192, 64, generator=torch.Generator().manual_seed(0))
    wanted = orthogonalise(matrices, torch.float32).to(device)
    return float((orthogonalise(matrices.to(device), dtype) - wanted).norm() / wanted.norm())
