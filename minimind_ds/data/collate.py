"""Read a micro-batch's tokens into tensors."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from minimind_ds.data.documents import IGNORE, Documents
from minimind_ds.data.layout import Layout

BOUNDARY_BLOCK = 64


class MicroBatch(NamedTuple):
    inputs: torch.Tensor
    targets: torch.Tensor
    # Restart at 0 with each document. A row's padding counts as one more document.
    positions: torch.Tensor
    # Where documents start in the flattened rows, then the total, repeated so that the length seldom changes.
    boundaries: torch.Tensor

    def to(self, device: torch.device) -> MicroBatch:
        return MicroBatch(*(tensor.to(device, non_blocking=True) for tensor in self))

    def pinned(self) -> MicroBatch:
        return MicroBatch(*(tensor.pin_memory() for tensor in self))


def collate(layout: Layout, documents: Documents) -> MicroBatch:
    shape = (layout.height, layout.width)
    inputs, targets = np.zeros(shape, np.int64), np.full(shape, IGNORE, np.int64)
    positions = np.tile(np.arange(layout.width), (layout.height, 1))
    for row, pieces in enumerate(layout.rows):
        end = 0
        for document, start, length in pieces.tolist():
            inputs[row, end : end + length], targets[row, end : end + length] = documents.read(document, start, length)
            end += length
            positions[row, end:] = np.arange(layout.width - end)
    starts = np.flatnonzero(positions == 0)
    boundaries = np.full((len(starts) // BOUNDARY_BLOCK + 1) * BOUNDARY_BLOCK, positions.size, np.int32)
    boundaries[: len(starts)] = starts
    return MicroBatch(*map(torch.from_numpy, (inputs, targets, positions, boundaries)))
