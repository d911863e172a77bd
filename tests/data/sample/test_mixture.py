import itertools
from collections import Counter

import numpy as np
import pytest

from minimind_ds.data.sample.mixture import SOURCE_STRIDE, MixtureSampler
from minimind_ds.data.sample.packing import EXAMPLE, LENGTH, cut
from minimind_ds.data.sample.sampler import Position

WIDTH = 32


class MadeUp:
    """Examples of random lengths, in which the last `target_share` of the positions are targets."""

    max_seq_len = WIDTH

    def __init__(self, count, longest, target_share=1.0, seed=0):
        self._lengths = np.random.default_rng(seed).integers(2, longest + 1, count)
        self._targets = np.ceil(self._lengths * target_share).astype(np.int64)
        self.slots, self.targets = count, int(self._targets.sum())

    def pieces_in(self, slots):
        return cut(slots, self._lengths[slots], WIDTH)

    def targets_of(self, pieces):
        return self._targets[pieces[:, EXAMPLE]]


def steps_from(sampler, position, count, rows=2):
    return list(itertools.islice(sampler.steps(position, rows), count))


@pytest.mark.parametrize("shares", [(0.5, 0.3, 0.2), (0.94, 0.05, 0.01), (0.1, 0.1, 0.8)])
@pytest.mark.parametrize("window", [0, 10**6])
def test_shares_hold_within_two_points_over_any_hundred_steps(shares, window):
    sources = [MadeUp(300_000, 32), MadeUp(2000, 30, target_share=0.2), MadeUp(90, 9, target_share=0.5)]
    sampler = MixtureSampler(sources, shares, seed=window)
    near_its_end = Position(0, window, len(sampler.window(0, window)) - 1000)
    by_step = []
    for step in steps_from(sampler, near_its_end, 1000):
        numbers = step.pieces[:, EXAMPLE] // SOURCE_STRIDE
        by_step.append(np.bincount(numbers, sampler.examples.targets_of(step.pieces), minlength=3))
    assert step.end.window == window + 1
    sums = np.lib.stride_tricks.sliding_window_view(np.array(by_step), 100, axis=0).sum(-1)
    assert np.abs(sums / sums.sum(1, keepdims=True) - shares).max() < 0.02


def test_a_source_is_seen_whole_before_any_of_it_repeats_and_no_row_holds_an_example_twice():
    sampler = MixtureSampler([MadeUp(50_000, 32), MadeUp(700, 8)], (0.9, 0.1), seed=3)
    seen = Counter(dict.fromkeys(range(SOURCE_STRIDE, SOURCE_STRIDE + 700), 0))
    for window in range(2):
        rows = sampler.window(0, window)
        for row in map(rows.__getitem__, range(len(rows))):
            assert row[:, LENGTH].sum() <= WIDTH and len(set(row[:, EXAMPLE])) == len(row)
            if row[0, EXAMPLE] >= SOURCE_STRIDE:
                seen.update(row[:, EXAMPLE].tolist())
                assert max(seen.values()) - min(seen.values()) <= 1
    assert min(seen.values()) > 10


def test_the_order_follows_from_the_seed_and_the_position_alone():
    def sampler(seed):
        return MixtureSampler([MadeUp(5000, 32), MadeUp(300, 8)], (0.7, 0.3), seed)

    walked = steps_from(sampler(0), Position(), 40, rows=512)[-1]
    assert walked.start.window > 0
    assert np.array_equal(sampler(0).step(walked.start, 512).pieces, walked.pieces)
    assert not np.array_equal(sampler(1).step(walked.start, 512).pieces, walked.pieces)
