"""Read a micro-batch's tokens into tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_map_only

from minimind_ds.config.batch import IGNORE
from minimind_ds.data.sample.examples import USUAL, Readable, Segment, Style
from minimind_ds.data.sample.layout import Layout
from minimind_ds.data.sample.packing import each_piece, mixed, numbers_within

# Lists whose length depends on the data are padded to a multiple of this, so that compiled code meets few lengths.
LIST_BLOCK = 64
LONGEST_PADDING = 512  # of one segment. More is cut up, since attention takes the square of a segment's length
LISTS = ("offsets", "target_table", "segment_table")


class MicroBatch(NamedTuple):
    """Rows of packed segments, and the targets among them. A token that is neither padding nor a target is prompt."""

    inputs: Tensor  # [rows, length]
    row_lengths: Tensor  # [rows]: where each row's padding begins
    positions: (
        Tensor  # [rows, length]: in each segment, from 0 or the end of its shared prompt. Padding has segments too.
    )
    offsets: Tensor  # [segments + filler]: where segments start in the flattened rows, then the total, repeated
    target_table: Tensor  # [3, targets + filler]: the three lists below, which reach the device in one copy
    segment_table: Tensor  # [2, segments + filler]: the two weights below, then 0. Padding is no segment here.
    style: Style = USUAL
    dropout_keys: Tensor | None = None  # [rows, length]
    prompts: tuple[Tensor, Tensor, Tensor] | None = None  # the fields of attention's `SharedPrompts`

    @property
    def target_indices(self) -> Tensor:
        """The places in the flattened rows that have a target, then 0."""
        return self.target_table[0]

    @property
    def targets(self) -> Tensor:
        """The token that follows each of those places, then IGNORE."""
        return self.target_table[1]

    @property
    def target_segments(self) -> Tensor:
        """The number of each target's segment, then 0."""
        return self.target_table[2]

    @property
    def segment_weights(self) -> Tensor:
        return self.segment_table[0]

    @property
    def replay_weights(self) -> Tensor:
        return self.segment_table[1]

    def sum_by_segment(self, by_target: Tensor) -> Tensor:
        """[targets + filler] to the shape of `segment_weights`. The filler's values must be 0."""
        return by_target.new_zeros(len(self.segment_weights)).index_add(0, self.target_segments, by_target)

    @property
    def targets_by_segment(self) -> Tensor:
        """How many each has, in the shape of `segment_weights`. The filler counts 1, so that one may divide by it."""
        return self.sum_by_segment((self.targets != IGNORE).float()).clamp(min=1)

    @property
    def is_padding(self) -> Tensor:
        """[rows, length]"""
        return torch.arange(self.inputs.shape[1], device=self.inputs.device) >= self.row_lengths[:, None]

    def stretched(self, lengths: Mapping[str, int]) -> MicroBatch:
        """Returns the same batch with more filler, so that each of its LISTS has the given length."""
        longer: dict[str, Any] = {}
        for name, length in lengths.items():
            values = getattr(self, name)
            filler = values[..., -1:].expand(*values.shape[:-1], length - values.shape[-1])
            longer[name] = torch.cat([values, filler], dim=-1)
        return self._replace(**longer)

    def to(self, device: torch.device) -> MicroBatch:
        """Copies the batch to `device`, without waiting."""
        return tree_map_only(Tensor, lambda tensor: tensor.to(device, non_blocking=True), self)

    def pinned(self) -> MicroBatch:
        """Returns a copy in page-locked memory, from which a GPU copies without making the host wait."""
        return tree_map_only(Tensor, Tensor.pin_memory, self)


def _with_filler(values: NDArray, filler: int) -> NDArray:
    """Pads the list up to the next multiple of LIST_BLOCK, with at least one filler."""
    return np.concatenate([values, np.full(LIST_BLOCK - len(values) % LIST_BLOCK, filler, values.dtype)])


def _shared_prompts(prompts: NDArray[np.int64], starts: NDArray[np.int64]) -> tuple[Tensor, Tensor, Tensor]:
    """`prompts` [2, rows, length] has the column and the length of each token's. `starts` are the segments'."""
    width, size = prompts.shape[2], prompts[0].size
    columns, shared = prompts.reshape(2, -1)[:, starts]
    # [segments, 2], flattened: each segment's keys are a stretch of its prompt, and then its own.
    firsts = np.stack([starts // width * width + columns, starts], axis=1).ravel()
    counts = np.stack([shared, np.diff(starts, append=size)], axis=1).ravel()
    keys = firsts.repeat(counts) + numbers_within(counts)
    key_offsets = _with_filler((np.cumsum(counts) - counts)[0::2].astype(np.int32), len(keys))
    return torch.from_numpy(prompts), torch.from_numpy(keys), torch.from_numpy(key_offsets)


def batch_of(rows: Sequence[Sequence[Segment]], height: int, width: int, style: Style = USUAL) -> MicroBatch:
    """The segments of each row side by side, padded to [height, width]."""
    inputs = np.zeros((height, width), np.int64)
    targets = np.full((height, width), IGNORE, np.int64)
    padding = np.arange(width) % LONGEST_PADDING
    positions = np.tile(padding, (height, 1))
    row_lengths = np.zeros(height, np.int64)
    segment_numbers = np.zeros((height, width), np.int64)
    keys = np.zeros((height, width), np.uint64)
    prompts = np.zeros((2, height, width), np.int64)
    weights: list[tuple[float, float]] = []
    for row, segments in enumerate(rows):
        end = prompt_start = 0
        for segment in segments:
            start, end = end, end + len(segment.inputs)
            inputs[row, start:end], targets[row, start:end] = segment.inputs, segment.targets
            segment_numbers[row, start:end] = len(weights)
            weights.append((segment.weight, segment.replay_weight))
            positions[row, start:end] = np.arange(end - start)
            keys[row, start:end] = segment.key
            if segment.shared:
                prompts[0, row, start:end], prompts[1, row, start:end] = prompt_start, segment.shared
            else:
                prompt_start = start
        row_lengths[row], positions[row, end:] = end, padding[: width - end]
    starts = np.flatnonzero(positions == 0)
    if style.span and not _keeps_within(style.span, positions, row_lengths):
        style = style._replace(span=0)
    dropout_keys = None
    if style.dropout:
        dropout_keys = torch.from_numpy((mixed(keys + positions.astype(np.uint64)) >> 33).astype(np.int64))
    target_indices = np.flatnonzero(targets != IGNORE)
    target_lists = [
        _with_filler(target_indices, 0),
        _with_filler(targets.ravel()[target_indices], IGNORE),
        _with_filler(segment_numbers.ravel()[target_indices], 0),
    ]
    weight_columns = np.array(weights, np.float32).reshape(-1, 2).T
    return MicroBatch(
        inputs=torch.from_numpy(inputs),
        row_lengths=torch.from_numpy(row_lengths),
        positions=torch.from_numpy(positions + prompts[1]),
        offsets=torch.from_numpy(_with_filler(starts.astype(np.int32), positions.size)),
        target_table=torch.from_numpy(np.stack(target_lists)),
        segment_table=torch.from_numpy(np.stack([_with_filler(column, 0) for column in weight_columns])),
        style=style,
        dropout_keys=dropout_keys,
        prompts=_shared_prompts(prompts, starts) if style.shares_prompts else None,
    )


def _keeps_within(span: int, positions: NDArray[np.int64], row_lengths: NDArray[np.int64]) -> bool:
    """It is false in the step in which fragments give way to whole rows."""
    width = positions.shape[1]
    is_real = np.arange(0, width, span) < row_lengths[:, None]
    return width % span == 0 and not positions[:, ::span][is_real].any()


def collate(layout: Layout, examples: Readable, style: Style = USUAL) -> MicroBatch:
    """Read the pieces of `layout`, and pad them to its shape."""
    rows = [[segment for piece in each_piece(row) for segment in examples.read(piece)] for row in layout.rows]
    return batch_of(rows, layout.height, layout.width, style)
