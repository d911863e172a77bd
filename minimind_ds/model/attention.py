"""Causal attention that stays inside each document: a plain kernel, two for the CPU and one for CUDA.

A kernel takes queries [rows, length, heads, dim], keys and values [rows, length, kv_heads, dim], and the
document bounds. It returns the queries' shape.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from minimind_ds.model import document_attention
from minimind_ds.model.stored import stored

# A kernel with a mask takes the square of a row's length, in time and compiled also in memory. On a CPU, in longer rows
# than these, it is quicker to go document by document.
LONGEST_MASKED_ROW, LONGEST_MASKED_ROW_COMPILED = 256, 512
QUERY_BLOCK = 128
MAX_QUERY_BLOCKS = 4
MAX_FLASH_HEAD_DIM = 256


class SharedPrompts(NamedTuple):
    """This is for replies that follow one copy of their prompt. Each attends to that, and to itself."""

    places: Tensor  # [2, rows, length]: the column at which a token's prompt begins, and its length; 0 for none
    # For FlashAttention: each document's prompt and own tokens in the flattened rows, and where those lists begin.
    keys: Tensor
    key_offsets: Tensor


class DocumentBounds(NamedTuple):
    """This says where the documents of packed rows begin, in the two forms that the kernels take."""

    positions: Tensor  # [rows, length]: each token's position in its own document
    offsets: Tensor | None = None  # FlashAttention's cu_seqlens: the starts in the flattened rows, then the total
    span: int = 0  # if set, no document crosses a multiple of this many columns
    prompts: SharedPrompts | None = None
    given_positions: Tensor | None = None  # for a user's code, which may put others in their place, as for a window

    def offsets_hold(self) -> bool:
        """Whether there are offsets, and they say what the positions say."""
        is_unchanged = self.given_positions is None or self.given_positions is self.positions
        return self.offsets is not None and is_unchanged


Kernel = Callable[[Tensor, Tensor, Tensor, DocumentBounds], Tensor]


def _visible(bounds: DocumentBounds, first: int, end: int) -> Tensor:
    """[rows, end - first, end]: which keys the queries in columns first to end may see."""
    positions = bounds.positions[:, first:end, None]
    columns = torch.arange(end, device=positions.device)
    distance = columns[first:, None] - columns  # how far each key lies before each query
    if bounds.prompts is None:
        return (distance >= 0) & (distance <= positions)
    start, length = bounds.prompts.places[:, :, first:end, None]
    return (distance >= 0) & (distance <= positions - length) | (columns >= start) & (columns < start + length)


def span_by_span(kernel: Kernel, queries: Tensor, keys: Tensor, values: Tensor, bounds: DocumentBounds) -> Tensor:
    """Each span is taken for a row of its own, so that a kernel with a mask does far less work."""
    if not bounds.span:
        return kernel(queries, keys, values, bounds)
    short = [tensor.reshape(-1, bounds.span, *tensor.shape[2:]) for tensor in (queries, keys, values, bounds.positions)]
    return kernel(short[0], short[1], short[2], DocumentBounds(short[3])).reshape(queries.shape)


def plain(queries: Tensor, keys: Tensor, values: Tensor, bounds: DocumentBounds) -> Tensor:
    """torch's attention under a mask. It runs anywhere, and is what the others are checked against."""
    group = queries.shape[2] // keys.shape[2]
    # Repeated rather than passed with enable_gqa, which with a mask leaves CUDA only its slowest backend.
    keys, values = (tensor.repeat_interleave(group, dim=2).transpose(1, 2) for tensor in (keys, values))
    mask = _visible(bounds, 0, queries.shape[1])[:, None]
    return F.scaled_dot_product_attention(queries.transpose(1, 2), keys, values, mask).transpose(1, 2)


def matmul(queries: Tensor, keys: Tensor, values: Tensor, bounds: DocumentBounds) -> Tensor:
    """Batched matmuls with each query group folded into the rows. Blocks of queries skip the keys after them."""
    rows, length, heads, dim = queries.shape
    kv_heads = keys.shape[2]
    # The scores are in powers of two, which a CPU takes faster than powers of e.
    grouped = (queries * (dim**-0.5 / math.log(2))).view(rows, length, kv_heads, -1, dim).transpose(1, 2)
    keys, values = keys.transpose(1, 2).contiguous(), values.transpose(1, 2).contiguous()
    # Where the length changes from step to step, asking for it would compile the model anew in mid-run.
    blocks = MAX_QUERY_BLOCKS if statically_known_true(length >= MAX_QUERY_BLOCKS * QUERY_BLOCK) else 1
    ends = [length * (block + 1) // blocks for block in range(blocks)]
    places = list(zip([0, *ends[:-1]], ends, strict=True))
    outputs = []
    for (first, end), block in zip(places, grouped.split([end - first for first, end in places], 2), strict=True):
        scores = (block.flatten(2, 3) @ keys[:, :, :end].transpose(2, 3)).view(rows, kv_heads, end - first, -1, end)
        scores = scores + _bias(bounds, first, end, scores.dtype)
        # As in FlashAttention, the softmax's division waits for the output, which is far smaller than the scores.
        weights = (scores - scores.detach().amax(-1, keepdim=True)).exp2()
        mixed = (weights.flatten(2, 3) @ values[:, :, :end]).view(rows, kv_heads, end - first, -1, dim)
        outputs.append((mixed / weights.sum(-1, keepdim=True, dtype=torch.float32)).to(mixed.dtype).transpose(1, 2))
    # Else int8's rounding would gather a lone block's values one at a time.
    joined = torch.cat(outputs, dim=1) if blocks > 1 else stored(outputs[0].contiguous())
    return joined.reshape(rows, length, heads, dim)


def _bias(bounds: DocumentBounds, first: int, end: int, dtype: torch.dtype) -> Tensor:
    """[rows, 1, end - first, 1, end]: 0 for the keys that a query may see, and minus infinity for the others."""
    bias = torch.where(_visible(bounds, first, end), 0.0, -torch.inf).to(dtype)[:, None, :, None]
    return stored(bias)  # else it would be worked out again for each head, which takes as long as softmax


def by_document(queries: Tensor, keys: Tensor, values: Tensor, bounds: DocumentBounds) -> Tensor:
    """FlashAttention over the documents themselves, on a CPU."""
    if not bounds.offsets_hold():
        return plain(queries, keys, values, bounds)
    rows, length, heads, _ = queries.shape
    # The operator follows no autocast, and reads each head as if it lay in one piece.
    queries, keys = queries.to(values.dtype).contiguous(), keys.to(values.dtype)
    # Repeated, since the backward pass gives each core a head of the keys.
    keys, values = (tensor.repeat_interleave(heads // tensor.shape[2], dim=2) for tensor in (keys, values))
    by_head = [tensor.flatten(0, 1).transpose(0, 1)[None] for tensor in (queries, keys, values)]
    prompts = None
    if bounds.prompts is not None:
        columns, lengths = bounds.prompts.places
        prompts = torch.stack([columns + torch.arange(rows)[:, None] * length, lengths]).flatten(1)
    mixed, _ = document_attention.attend(*by_head, bounds.offsets, prompts)
    return mixed[0].transpose(0, 1).reshape(queries.shape)


def varlen(queries: Tensor, keys: Tensor, values: Tensor, bounds: DocumentBounds) -> Tensor:
    """FlashAttention over the documents themselves. CUDA only, in 16 bits."""
    if not bounds.offsets_hold():
        return plain(queries, keys, values, bounds)
    length = queries.shape[1]
    tokens = [tensor.flatten(0, 1) for tensor in (queries, keys, values)]  # [rows x length, heads, dim]
    key_offsets = bounds.offsets
    if bounds.prompts is not None:
        # With more keys than queries, the causal mask ends at the last of both. So a reply sees all of its prompt.
        tokens[1:] = [tensor.index_select(0, bounds.prompts.keys) for tensor in tokens[1:]]
        key_offsets = bounds.prompts.key_offsets
    # The operator behind torch's `varlen_attn`, whose Python wrapper costs a fifth of a micro-batch's host time.
    mixed, *_ = torch.ops.aten._flash_attention_forward(
        *tokens, bounds.offsets, key_offsets, length, length, dropout_p=0.0, is_causal=True, return_debug_mask=False
    )
    return mixed.view(queries.shape)


def fastest(device: torch.device, dtype: torch.dtype, compiled: bool, head_dim: int, length: int) -> Kernel:
    """The kernel to try first, for rows of up to that `length`."""
    if device.type == "cpu":
        suits_matmul = compiled and dtype != torch.float16  # which its sums could overflow before their division
        masked, longest = (matmul, LONGEST_MASKED_ROW_COMPILED) if suits_matmul else (plain, LONGEST_MASKED_ROW)
        return masked if length <= longest else by_document
    has_flash_attention = dtype != torch.float32 and torch.cuda.get_device_capability(device)[0] >= 8
    return varlen if has_flash_attention and head_dim % 8 == 0 and head_dim <= MAX_FLASH_HEAD_DIM else plain
