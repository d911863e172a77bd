"""Where conversations are cut to fit a row, worked out for many at once."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Cuts(NamedTuple):
    """Each is [conversations]."""

    kept_tokens: NDArray[np.int64]
    kept_targets: NDArray[np.int64]
    lost_targets: NDArray[np.int64]


def cut_conversations(mask: NDArray[np.bool_], offsets: NDArray[np.int64], max_seq_len: int) -> Cuts:
    """Keep each up to its last whole reply that fits a row; else as much of its first reply as fits; else nothing.

    Conversation i is `mask[offsets[i] : offsets[i + 1]]`, which is true on replies and false on its first token.
    """
    # A reply is a run of true. One more, empty and past the end, spares the searches a special case.
    edges = np.flatnonzero(mask[1:] != mask[:-1]) + 1
    reply_starts = np.append(edges[0::2], len(mask) + 1)
    reply_ends = np.append(edges[1::2], [len(mask), len(mask) + 1] if mask[-1] else [len(mask) + 1])
    targets_before = np.append(0, np.cumsum(reply_ends - reply_starts))  # [replies + 1]

    starts, ends = offsets[:-1], offsets[1:]
    limits = np.minimum(ends, starts + max_seq_len + 1)
    first_reply = np.searchsorted(reply_ends, starts, side="right")
    end_of_fitting = np.searchsorted(reply_ends, limits, side="right")
    end_of_all = np.searchsorted(reply_ends, ends, side="right")

    has_whole_reply = end_of_fitting > first_reply
    part_of_first = np.maximum(0, limits - reply_starts[first_reply])
    kept_end = np.where(has_whole_reply, reply_ends[end_of_fitting - 1], np.where(part_of_first > 0, limits, starts))
    whole_targets = targets_before[end_of_fitting] - targets_before[first_reply]
    kept_targets = np.where(has_whole_reply, whole_targets, part_of_first)
    return Cuts(
        kept_end - starts, kept_targets, targets_before[end_of_all] - targets_before[first_reply] - kept_targets
    )
