"""How much memory a run needs, by arithmetic."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch

from minimind_ds.config.batch import ceil_div
from minimind_ds.config.lora import Lora
from minimind_ds.config.precision import Precision, has_fp32_weights
from minimind_ds.config.settings import OptimizerName
from minimind_ds.config.units import show_bytes
from minimind_ds.errors import InputError
from minimind_ds.model import attention
from minimind_ds.model.grouped_matmul import BLOCKS_AN_EXPERT
from minimind_ds.model.head import chunk_tokens
from minimind_ds.model.shape import ModelShape
from minimind_ds.model.transformer import ComputePath, Transformer, initial_weights
from minimind_ds.recipe.optimizers import ADAM_MOMENTS, OPTIMIZERS


def activation_bytes(
    shape: ModelShape, rows: int, length: int, value_bytes: int, checkpointing: bool, keeps_scores: bool = False
) -> int:
    """The estimate is for compiled blocks.

    `keeps_scores` is for the CPU's kernel for short rows; FlashAttention recomputes its scores.
    """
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
    kernel = attention.fastest(device, dtype, True, shape.head_dim, length)
    model.use(ComputePath(kernel, compiled=True, chunked_head=True))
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


# Positions in a micro-batch above which a device is no faster.
MAX_USEFUL_POSITIONS = {"cpu": 4096, "cuda": 131072}
BYTES_A_LOGIT_BY_TOKEN = 12  # logits, their softmax and a teacher's, all in fp32
HEADROOM = 0.85  # of the limit, for what the arithmetic leaves out


def require_host_memory(shape: ModelShape, available: int) -> None:
    """Every rank builds the whole model on the host, beside its first weights: 8 bytes a parameter."""
    if 8 * shape.parameters > available:
        raise InputError(
            f"a model of {shape.parameters:,} parameters needs {show_bytes(8 * shape.parameters)} of host memory "
            f"for each rank, and there is {show_bytes(available)}. Choose a smaller model."
        )


@dataclass(frozen=True)
class MemoryEstimate:
    """A rank's device memory, by arithmetic."""

    shape: ModelShape
    max_seq_len: int
    precision: Precision
    zero_stage: int
    ranks: int
    optimizer: OptimizerName
    offload: bool
    lora: Lora | None = None
    frozen: ModelShape | None = None  # of a teacher, or of a reference with weights of its own
    loss_by_token: bool = False  # whether autograd takes the head's gradient, from fp32 logits
    average_weights: bool = False

    @property
    def trainable(self) -> int:
        """The parameters that have a gradient and optimizer state."""
        return self.shape.adapter_parameters(self.lora) if self.lora else self.shape.parameters

    @property
    def weight_bytes(self) -> int:
        return (self.shape.parameters + (self.trainable if self.lora else 0)) * self._bytes_a_weight

    @property
    def gradient_bytes(self) -> int:
        return self.trainable * self._bytes_a_weight

    @property
    def frozen_bytes(self) -> int:
        """Each rank holds the teacher or the reference whole, in fp32."""
        return 4 * self.frozen.parameters if self.frozen else 0

    @property
    def _bytes_a_weight(self) -> int:
        return 4 if has_fp32_weights(self.precision) else 2

    def state_bytes(self) -> dict[str, int]:
        """Everything but activations."""
        fp32_shard_bytes = 0 if self.offload else 4 * ceil_div(self.trainable, self.ranks)
        in_matrices = 1 if self.lora else self.shape.layers * self.shape.block_matrix_parameters / self.trainable
        moments = in_matrices * len(OPTIMIZERS[self.optimizer].matrix_moments) + (1 - in_matrices) * len(ADAM_MOMENTS)
        parts = {
            "weights": ceil_div(self.weight_bytes, self.ranks) if self.zero_stage == 3 else self.weight_bytes,
            # The unreduced gradient (a bucket of it, with 16-bit weights), and this rank's reduced share.
            "gradients": self.gradient_bytes + fp32_shard_bytes,
            # ZeRO keeps fp32 masters beside the weights, even when those are fp32.
            "optimizer": int(fp32_shard_bytes * (1 + moments + self.average_weights)),
        }
        if self.ranks > 1 and has_fp32_weights(self.precision) and self.zero_stage < 3 and not self.offload:
            # What is on its way, and the padding by which each rank's shard can hold the largest matrix whole.
            padded = 0 if self.lora else self.ranks * self.shape.largest_matrix
            parts["exchange"] = self.gradient_bytes + 4 * max(0, padded - self.trainable)
        if self.frozen:
            parts["frozen model"] = self.frozen_bytes
        return parts

    def rollout_bytes(self, limit: int) -> int:
        """What the generator's keys and values may take: half of the room, since dropping rows copies them."""
        return max(0, limit - sum(self.state_bytes().values()) - self.weight_bytes) // 2

    def require_room(self, available: int) -> None:
        """Refuse a model whose state alone is too much for the device."""
        needed = sum(self.state_bytes().values())
        if needed > available:
            raise InputError(
                f"the weights, gradients and optimizer state of {self.shape.parameters:,} parameters need "
                f"{show_bytes(needed)} a rank, and the device has {show_bytes(available)}. Choose a smaller model, "
                "--lora-rank, more ranks, zero3.json or zero2_offload.json."
            )

    def activation_bytes(self, rows: int, checkpointing: bool, device_type: str) -> int:
        value_bytes = 4 if self.precision == "fp32" else 2
        kept = activation_bytes(self.shape, rows, self.max_seq_len, value_bytes, checkpointing)
        if device_type != "cpu":
            kept += expert_block_bytes(self.shape, rows * self.max_seq_len, value_bytes, checkpointing)
        if self.frozen:  # it keeps nothing, so one layer's values are the most that it holds
            kept += activation_bytes(replace(self.frozen, layers=1), rows, self.max_seq_len, value_bytes, False)
            if device_type != "cpu":
                kept += expert_block_bytes(replace(self.frozen, layers=1), rows * self.max_seq_len, value_bytes, False)
        logit_bytes = BYTES_A_LOGIT_BY_TOKEN if self.loss_by_token else value_bytes
        return kept + head_bytes(self.shape, rows * self.max_seq_len, logit_bytes, device_type)

    def rows_that_fit(self, limit: int | None, checkpointing: bool, device_type: str) -> int:
        """The largest micro-batch that is worth having within `limit` bytes, and one row at least."""
        rows = max(1, MAX_USEFUL_POSITIONS[device_type] // self.max_seq_len)
        room = math.inf if limit is None else limit * HEADROOM - sum(self.state_bytes().values())
        while rows > 1 and self.activation_bytes(rows, checkpointing, device_type) > room:
            rows -= 1
        return rows
