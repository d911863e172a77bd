"""How many bytes a forward pass keeps for the backward pass."""

from __future__ import annotations

import torch

from minimind_ds.model import attention
from minimind_ds.model.presets import ModelShape
from minimind_ds.model.transformer import Transformer, initial_weights


def activation_bytes(
    shape: ModelShape, rows: int, length: int, value_bytes: int, checkpointing: bool, keeps_scores: bool = False
) -> int:
    """For compiled blocks. `keeps_scores` is for the CPU kernel; FlashAttention recomputes its scores."""
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    # The input and both normed streams, the stream after attention, attention's inputs and output, SwiGLU's three.
    block = (4 * shape.hidden_size + 2 * queries + 2 * keys + 3 * shape.intermediate_size) * value_bytes
    if shape.qk_norm:
        block += (queries + keys) * value_bytes
    if keeps_scores:
        # The scores' softmax. Four blocks of queries see five eighths of the square.
        block += int(shape.heads * length * (5 / 8 if length >= 512 else 1) * value_bytes)
    blocks = shape.layers * shape.hidden_size * value_bytes + block if checkpointing else shape.layers * block
    head = (2 * shape.hidden_size + shape.vocab_size) * value_bytes
    return rows * length * (blocks + head)


def saved_bytes(shape: ModelShape, rows: int, length: int, device: torch.device, dtype: torch.dtype) -> int:
    """What autograd really keeps on this device's fast path, weights and their 16-bit copies aside."""
    model = Transformer(shape, initial_weights(shape, 0)).to(device)
    model.kernel = attention.fastest(device, dtype, compiled=True)
    model.set_compiled(True)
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
        model(positions % shape.vocab_size, positions % shape.vocab_size, positions, boundaries)
    return sum(storages.values())
