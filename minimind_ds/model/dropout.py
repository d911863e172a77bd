"""Dropout (Srivastava et al., 2014) that draws no random numbers.

A token's mask is a hash of its key. So it is the same on any rank, in any micro-batch, and when it is computed again.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

KEY_BITS = 31  # the product of two keys fits int64
LEVELS = 1 << 15
PLACES_IN_A_BLOCK = 2  # after attention, and after the feed-forward layer


class Dropout(NamedTuple):
    """This holds the masks' keys for one block and one micro-batch."""

    chance: float
    keys: Tensor  # [rows, length]
    multipliers: Tensor  # [places, hidden size]

    def applied(self, x: Tensor, place: int) -> Tensor:
        """`x` is [rows, length, hidden size]. This is multiply-shift hashing (Dietzfelbinger et al., 1997)."""
        levels = (self.keys[:, :, None] * self.multipliers[place] >> 16) & (LEVELS - 1)
        return x * (levels >= round(self.chance * LEVELS)) / (1 - self.chance)


@cache
def multipliers(layer: int, hidden_size: int, device: torch.device) -> Tensor:
    """Odd numbers, the same on every machine."""
    generator = torch.Generator().manual_seed(layer)
    return (torch.randint(1 << KEY_BITS, (PLACES_IN_A_BLOCK, hidden_size), generator=generator) | 1).to(device)
