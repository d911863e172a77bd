"""How much memory a run needs, by arithmetic."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from minimind_ds.config.batch import ceil_div
from minimind_ds.config.lora import Lora
from minimind_ds.config.precision import Precision, has_fp32_weights
from minimind_ds.config.settings import OptimizerName
from minimind_ds.config.units import show_bytes
from minimind_ds.errors import InputError
from minimind_ds.model.activations import activation_bytes, expert_block_bytes, head_bytes
from minimind_ds.model.shape import ModelShape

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
class Footprint:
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

    @property
    def trainable(self) -> int:
        """The parameters that have a gradient and optimizer state."""
        return self.shape.adapter_parameters(self.lora) if self.lora else self.shape.parameters

    @property
    def weight_bytes(self) -> int:
        """Of one whole copy of the weights."""
        return (self.shape.parameters + (self.trainable if self.lora else 0)) * self._bytes_a_weight

    @property
    def gradient_bytes(self) -> int:
        """Of one whole gradient."""
        return self.trainable * self._bytes_a_weight

    @property
    def frozen_bytes(self) -> int:
        """Of the teacher or the reference, which each rank holds whole in fp32."""
        return 4 * self.frozen.parameters if self.frozen else 0

    @property
    def _bytes_a_weight(self) -> int:
        return 4 if has_fp32_weights(self.precision) else 2

    def state_bytes(self) -> dict[str, int]:
        """Everything but activations."""
        fp32_shard_bytes = 0 if self.offload else 4 * ceil_div(self.trainable, self.ranks)
        moments = 2.0
        if self.optimizer == "muon":  # it keeps one moment of each matrix, where AdamW keeps two
            moments -= 1 if self.lora else self.shape.layers * self.shape.block_matrix_parameters / self.trainable
        parts = {
            "weights": ceil_div(self.weight_bytes, self.ranks) if self.zero_stage == 3 else self.weight_bytes,
            # The unreduced gradient (a bucket of it, with 16-bit weights), and this rank's reduced share.
            "gradients": self.gradient_bytes + fp32_shard_bytes,
            # ZeRO keeps fp32 masters beside the weights, even when those are fp32.
            "optimizer": int(fp32_shard_bytes * (1 + moments)),
        }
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
                "more ranks, zero3.json or zero2_offload.json."
            )

    def activation_bytes(self, rows: int, checkpointing: bool, device_type: str) -> int:
        """For a micro-batch of `rows`."""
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
