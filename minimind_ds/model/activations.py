"""How many bytes a forward pass keeps for the backward pass."""

from __future__ import annotations

from minimind_ds.model.presets import ModelShape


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
        block += int(2 * shape.heads * length * (0.625 if length >= 512 else 1) * value_bytes)
    blocks = shape.layers * shape.hidden_size * value_bytes + block if checkpointing else shape.layers * block
    head = (2 * shape.hidden_size + shape.vocab_size) * value_bytes
    return rows * length * (blocks + head)
