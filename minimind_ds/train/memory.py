"""Keep a run inside its memory by shrinking the micro-batch, which does not change the update."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from minimind_ds.config.batch import BatchSize
from minimind_ds.config.precision import Precision, has_fp32_weights
from minimind_ds.config.settings import OptimizerName
from minimind_ds.config.units import show_bytes
from minimind_ds.model.presets import ModelShape
from minimind_ds.model.transformer import Transformer

NOTHING_LEFT = "Lower --max-seq-len, choose a smaller --model, or use zero2_offload.json."


def state_bytes(
    shape: ModelShape, precision: Precision, stage: int, ranks: int, optimizer: OptimizerName, offload: bool
) -> dict[str, int]:
    """A rank's device memory for everything but activations."""
    whole, shard = shape.parameters, -(-shape.parameters // ranks)
    width = 4 if has_fp32_weights(precision) else 2
    moments = 2 - (shape.layers * shape.block_matrix_parameters / whole if optimizer == "muon" else 0)
    return {
        "weights": width * (shard if stage == 3 else whole),
        # The unreduced gradient (a bucket of it, with 16-bit weights), and this rank's reduced share.
        "gradients": width * whole + (0 if offload else 4 * shard),
        # ZeRO keeps fp32 masters beside the weights, even when those are fp32.
        "optimizer": 0 if offload else int(4 * shard * (1 + moments)),
    }


@dataclass
class MemoryGuard:
    model: Transformer
    size: BatchSize
    limit: int
    warn: Callable[[str], None]
    _exhausted: bool = False

    def shrink(self, cause: str) -> bool:
        """Take the next measure. False if none is left."""
        if self.size.micro_batch_size > 1:
            self.adopt(self.size.micro_batch_size // 2, self.model.gradient_checkpointing, cause)
        elif not self.model.gradient_checkpointing:
            self.adopt(1, True, cause)
        else:
            return False
        return True

    def adopt(self, rows: int, checkpointing: bool, cause: str) -> None:
        if rows < self.size.micro_batch_size:
            earlier, self.size = self.size.micro_batch_size, self.size.capped(rows)
            self.warn(
                f"{cause}: micro-batch {earlier} -> {self.size.micro_batch_size}, "
                f"accumulation {self.size.accumulation_steps}. The update stays the same."
            )
        if checkpointing and not self.model.gradient_checkpointing:
            self.model.gradient_checkpointing = True
            self.warn(f"{cause}: one row is too much, so gradient checkpointing is on. The update stays the same.")

    def advice(self, tokens_per_step: int) -> str:
        """For when memory ran out where the work could not be redone."""
        if (rows := self.size.micro_batch_size) > 1:
            return (
                f"Run again with --micro-batch-size {rows // 2} --tokens-per-step {tokens_per_step}, "
                "and no --accumulation-steps: that is the same update."
            )
        return NOTHING_LEFT if self.model.gradient_checkpointing else "Run again with --gradient-checkpointing."

    def watch(self, peak: int) -> bool:
        """Whether `peak` made it shrink. Over the limit with nothing left to shrink, the run goes on."""
        if peak <= self.limit or self._exhausted:
            return False
        cause = f"{show_bytes(peak)} of memory is over the limit of {show_bytes(self.limit)}"
        if self.shrink(cause):
            return True
        self._exhausted = True
        self.warn(f"{cause}, even with one row and gradient checkpointing. {NOTHING_LEFT}")
        return False
