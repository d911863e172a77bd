"""The levels of --compression. docs/contributing/experiments.md has the runs behind them."""

from __future__ import annotations

from typing import Literal, NamedTuple

Compression = Literal["none", "bf16", "int8", "int4"]
BLOCK = 64  # values that are rounded together, with one scale
SCALE_BITS = 16
MAX_BUCKETS, MIN_BUCKET_PARAMETERS = 8, 150_000


class Level(NamedTuple):
    """How many bits a value gets on its way between nodes, and what that costs."""

    gradient_bits: int
    update_bits: int
    more_tokens: float  # the share by which a run must be longer to reach the same loss

    def describe(self) -> str:
        """Returns the first screen's line."""
        return f"gradients in {self.gradient_bits} bits and updates in {self.update_bits}"


LEVELS: dict[Compression, Level] = {
    "none": Level(32, 32, 0.0),
    "bf16": Level(16, 16, 0.0),
    "int8": Level(8, 4, 0.0),
    "int4": Level(4, 2, 0.02),
}


def bytes_a_value(bits: int) -> float:
    """With its share of the scale that a block of integers has."""
    return (bits + (SCALE_BITS / BLOCK if bits < 16 else 0)) / 8


def bits_within_a_node(level: Compression) -> int:
    """A gradient is summed inside its node before it is rounded for the network, and need not be rounded much there."""
    return max(16, LEVELS[level].gradient_bits)


def buckets_for(layers: int, parameters: int) -> int:
    """Returns in how many parts the layers' matrices travel.

    More overlap better with computing, but each costs a message.
    """
    return max(1, min(layers, MAX_BUCKETS, parameters // MIN_BUCKET_PARAMETERS))
