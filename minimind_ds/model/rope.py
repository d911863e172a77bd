"""Rotary position embedding (RoPE; Su et al., 2021), and the ways of stretching it over a longer context."""

from __future__ import annotations

import math
from functools import cache

import torch
from torch import Tensor

from minimind_ds.model.shape import ModelShape, RopeScaling

Rotation = tuple[Tensor, Tensor]  # cosines and sines, each [rows, length, 1, head_dim / 2]


@cache
def frequencies(head_dim: int, theta: float, scaling: RopeScaling | None, device: torch.device) -> Tensor:
    """[head_dim / 2], in radians a position. Not a buffer: casting the model to 16 bits would round them too."""
    plain = 1.0 / theta ** (torch.arange(0, head_dim, 2, device=device).float() / head_dim)
    if scaling is None:
        return plain
    return torch.lerp(plain, plain / scaling.factor, _slowed_share(plain, theta, scaling).clamp(0, 1))


def _slowed_share(plain: Tensor, theta: float, scaling: RopeScaling) -> Tensor:
    """1 for pairs that turned too slowly to come round in the original context; 0 for those that came round often."""
    if scaling.rope_type == "linear":
        return torch.ones_like(plain)
    turns_at_1_radian = scaling.original_max_position_embeddings / (2 * math.pi)
    if scaling.rope_type == "llama3":
        turns = plain * turns_at_1_radian
        return (scaling.high_freq_factor - turns) / (scaling.high_freq_factor - scaling.low_freq_factor)
    # YaRN (Peng et al., 2023) ramps over the pairs, from the one that makes beta_fast turns to that with beta_slow.
    pairs = len(plain)
    first, last = (
        pairs * math.log(turns_at_1_radian / turns, theta) for turns in (scaling.beta_fast, scaling.beta_slow)
    )
    first, last = max(0, math.floor(first)), min(2 * pairs - 1, math.ceil(last))
    return (torch.arange(pairs, device=plain.device) - first) / (last - first or 0.001)


def rotation_for(positions: Tensor, shape: ModelShape) -> Rotation:
    """`positions` is [rows, length]."""
    scaling = shape.rope_scaling
    angles = positions[:, :, None, None] * frequencies(shape.head_dim, shape.rope_theta, scaling, positions.device)
    if scaling is None:
        return angles.cos(), angles.sin()
    return angles.cos() * scaling.attention_factor, angles.sin() * scaling.attention_factor


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """It pairs the two halves of each head."""
    cos, sin = rotation
    first, second = x.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)
