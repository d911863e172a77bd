"""Frozen matrices in the layout of oneDNN's CPU kernels.

A plain matmul rearranges its matrix in every call, which is half of the work when there are few rows. In fp32 it also
goes to MKL, which runs at half of oneDNN's speed on AMD's recent CPUs.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

USUAL_ROWS = 64  # the layout is chosen for this many, and serves any number


def _has_kernels(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def prepacked(weight: Tensor) -> Tensor:
    """Returns the weight for `linear`, without gradients. It is `weight` itself where oneDNN has no kernels."""
    if weight.device.type != "cpu" or not _has_kernels(weight.dtype):
        return weight
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, USUAL_ROWS)
    return packed


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """`F.linear`, for a plain weight or a prepacked one."""
    if not weight.is_mkldnn:
        return F.linear(x, weight)
    output: Tensor = torch.ops.mkldnn._linear_pointwise(x.to(weight.dtype), weight, None, "none", [], "")
    return output
