"""How many bytes a forward pass keeps for the backward pass."""

from __future__ import annotations

import torch

from minimind_ds.model import attention
from minimind_ds.model.grouped_matmul import BLOCKS_AN_EXPERT
from minimind_ds.model.head import chunk_tokens
from minimind_ds.model.shape import ModelShape
from minimind_ds.model.transformer import ComputePath, Transformer, initial_weights


def activation_bytes(
    shape: ModelShape, rows: int, length: int, value_bytes: int, checkpointing: bool, keeps_scores: bool = False
) -> int:
    """For compiled blocks. `keeps_scores` is for the CPU kernel; FlashAttention recomputes its scores."""
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    # The input and both normed streams, the stream after attention, attention's inputs and output, SwiGLU's three.
    block = (4 * shape.hidden_size + 2 * queries + 2 * keys + 3 * shape.active_width) * value_bytes
    if shape.experts:  # the sorted copies of each token, before and after its experts
        block += 2 * shape.experts.active * shape.hidden_size * value_bytes
    if shape.qk_norm:
        block += (queries + keys) * value_bytes
    if keeps_scores:
        # The scores' softmax. Four blocks of queries see five eighths of the square.
        block += int(shape.heads * length * (5 / 8 if length >= 512 else 1) * value_bytes)
    blocks = shape.layers * shape.hidden_size * value_bytes + block if checkpointing else shape.layers * block
    # The last norm's input, and the head's gradient for that norm's output.
    return rows * length * (blocks + 2 * shape.hidden_size * value_bytes)


def expert_block_bytes(shape: ModelShape, tokens: int, value_bytes: int, checkpointing: bool) -> int:
    """What a GPU keeps besides, for its blocks of experts: their padding, and a copy of the weights for each."""
    if shape.experts is None:
        return 0
    padding = tokens * shape.experts.active // BLOCKS_AN_EXPERT * (shape.hidden_size + 3 * shape.intermediate_size)
    copies = (BLOCKS_AN_EXPERT + 1) * shape.experts.count * 3 * shape.hidden_size * shape.intermediate_size
    return (padding + copies) * value_bytes * (2 if checkpointing else shape.layers + 1)  # one more, for the gradient


def head_bytes(shape: ModelShape, tokens: int, value_bytes: int, device_type: str) -> int:
    """What the head needs for a moment: one chunk's logits, and their gradient."""
    return (
        2 * value_bytes * shape.vocab_size * min(tokens, chunk_tokens(shape.vocab_size, shape.hidden_size, device_type))
    )


def saved_bytes(shape: ModelShape, rows: int, length: int, device: torch.device, dtype: torch.dtype) -> int:
    """What autograd really keeps on this device's fast path, weights and their 16-bit copies aside."""
    model = Transformer(shape, initial_weights(shape, 0)).to(device)
    model.use(ComputePath(attention.fastest(device, dtype, True, shape.head_dim), compiled=True, chunked_head=True))
    weight_sizes = {tuple(sorted(parameter.shape)) for parameter in model.parameters()}
    storages: dict[int, int] = {}

    def count(tensor: torch.Tensor) -> torch.Tensor:
        if tuple(sorted(tensor.shape)) not in weight_sizes:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    positions = torch.arange(length, device=device).repeat(rows, 1)
    boundaries = torch.arange(rows + 1, device=device, dtype=torch.int32) * length
    autocast = torch.autocast(device.type, torch.bfloat16, enabled=dtype != torch.float32)
    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor), autocast:
        tokens = positions % shape.vocab_size
        hidden = model(tokens, attention.DocumentBounds(positions, boundaries))
        model.lm_head(hidden.flatten(0, 1), tokens.flatten())
    return sum(storages.values())
