"""A seeded permutation that needs no memory, in arithmetic that no library upgrade can change."""

from __future__ import annotations

import hashlib

import numpy as np
from numpy.typing import NDArray

ROUNDS = 6


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The SplitMix64 finaliser."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def permuted(places: NDArray[np.int64], count: int, *key: int) -> NDArray[np.int64]:
    """What stands at `places` in the shuffle of range(count) that `key` names."""
    digest = hashlib.sha512(",".join(map(str, key)).encode()).digest()
    round_keys = np.frombuffer(digest, "<u8", ROUNDS)
    half_bits = np.uint64(max(1, ((count - 1).bit_length() + 1) // 2))
    low_half = (np.uint64(1) << half_bits) - np.uint64(1)
    values, pending = places.astype(np.uint64), np.arange(len(places))
    # A Feistel network permutes a power of four; applied again until the value is in range, it permutes `count`.
    while len(pending):
        left, right = values[pending] >> half_bits, values[pending] & low_half
        for round_key in round_keys:
            left, right = right, left ^ (_mix(right + round_key) & low_half)
        values[pending] = (left << half_bits) | right
        pending = pending[values[pending] >= count]
    return values.astype(np.int64)
