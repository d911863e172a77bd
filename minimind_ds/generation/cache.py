"""The key-value cache, and the two attention kernels that use it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minimind_ds.errors import InputError
from minimind_ds.model.attention import DocumentBounds
from minimind_ds.model.shape import ModelShape
from minimind_ds.model.transformer import Transformer


class Stretch(NamedTuple):
    """Tokens to add to one row of the cache."""

    row: int
    start: int  # the position of the first
    tokens: Sequence[int]


def on_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copies the values without waiting for the device."""
    return torch.from_numpy(array).to(device, non_blocking=True)


def require_cache_serves(shape: ModelShape) -> None:
    if shape.code and not shape.code.can_decode:
        raise InputError(
            "this model cannot write text: its --model-code passes something between tokens outside of the attention "
            "kernel, or has other keys and values, and the decoder's cache keeps neither. It can still be trained on "
            "text, and `eval --data` gives its loss."
        )


class KeyValueCache:
    """A row for each sequence, in which a token's keys and values lie at its position.

    Attention never looks past a token's own position, so whatever an earlier sequence left in a row does no harm.
    """

    def __init__(self, model: Transformer, rows: int, capacity: int, dtype: torch.dtype) -> None:
        self._model = model
        shape = model.shape
        require_cache_serves(shape)
        size = shape.layers, 2, rows, shape.kv_heads, capacity, shape.head_dim
        self._tensor = torch.zeros(size, dtype=dtype, device=model.device)

    def copy(self, source: int, targets: list[int], length: int) -> None:
        """The first `length` positions of one row into others."""
        rows = on_device(np.array(targets), self._model.device)
        self._tensor[:, :, rows, :, :length] = self._tensor[:, :, source, None, :, :length].clone()

    def decode(self, tokens: Tensor, positions: Tensor, longest: int) -> Tensor:
        """Add one token to each of the first rows, and return their last hidden states [rows, hidden size]."""
        visible = torch.arange(longest, device=tokens.device) <= positions[:, None, None, None]
        # Attention would turn the mask into this, but anew in each layer.
        bias = torch.where(visible, 0.0, -torch.inf).to(self._tensor.dtype)
        rows = torch.arange(len(tokens), device=tokens.device)
        kernels = [partial(_attend_one, layer[:, : len(tokens), :, :longest], bias, rows) for layer in self._tensor]
        return self._model.with_kernels(tokens[:, None], positions[:, None], kernels)[:, 0]

    def extend(self, stretches: Sequence[Stretch]) -> None:
        """The stretches go through the matrices end to end, with no padding. Only attention sees them as rows."""
        rows, starts = (np.array([stretch[field] for stretch in stretches]) for field in (0, 1))
        lengths = np.array([len(stretch.tokens) for stretch in stretches])
        columns = np.arange(lengths.max())
        is_real = columns < lengths[:, None]  # [stretches, width]
        within = np.minimum(columns, lengths[:, None] - 1)  # padding repeats a stretch's last token
        arrays = _Places(
            rows=rows,
            row_of_token=rows.repeat(lengths),
            positions=(starts[:, None] + columns)[is_real],
            to_rows=(lengths.cumsum() - lengths)[:, None] + within,
            from_rows=np.flatnonzero(is_real),
        )
        device = self._model.device
        places = _Places(*(on_device(array, device) for array in arrays))
        longest = int((starts + lengths).max())
        visible = torch.arange(longest, device=device) <= places.positions[places.to_rows][:, None, :, None]
        kernels = [partial(_attend_many, layer[:, :, :, :longest], visible, places) for layer in self._tensor]
        tokens = on_device(np.concatenate([stretch.tokens for stretch in stretches]), device)
        self._model.with_kernels(tokens[None], places.positions[None], kernels, only_attention=True)


class _Places(NamedTuple):
    rows: Any  # [stretches]: in the cache
    row_of_token: Any  # [tokens]
    positions: Any  # [tokens]
    to_rows: Any  # [stretches, width]: which token stands there
    from_rows: Any  # [tokens]: where it stands in the flattened rows


def _attend_one(
    cache: Tensor, bias: Tensor, rows: Tensor, queries: Tensor, keys: Tensor, values: Tensor, bounds: DocumentBounds
) -> Tensor:
    """`cache` is one layer's [2, rows, kv_heads, positions, head_dim]."""
    # Not `scatter_`, which in 16 bits on a CPU copies the whole cache.
    cache[:, rows, :, bounds.positions[:, 0]] = torch.cat([keys, values], dim=1)
    # The query heads that share a key head go in as that head's rows.
    grouped = queries.reshape(len(keys), keys.shape[2], -1, keys.shape[3])
    return F.scaled_dot_product_attention(grouped, cache[0], cache[1], bias).reshape(queries.shape)


def _attend_many(
    cache: Tensor, visible: Tensor, places: _Places, queries: Tensor, keys: Tensor, values: Tensor, _: DocumentBounds
) -> Tensor:
    cache[0][places.row_of_token, :, places.positions] = keys[0]
    cache[1][places.row_of_token, :, places.positions] = values[0]
    # Repeated, since with enable_gqa and a mask CUDA has only a kernel of quadratic memory.
    keys, values = cache[:, places.rows].repeat_interleave(queries.shape[2] // keys.shape[2], dim=2)
    mixed = F.scaled_dot_product_attention(queries[0][places.to_rows].transpose(1, 2), keys, values, visible)
    return mixed.transpose(1, 2).flatten(0, 1)[None, places.from_rows]
