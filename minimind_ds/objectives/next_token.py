"""Next-token prediction, for pretraining and for fine-tuning on conversations."""

from __future__ import annotations

from torch import Tensor, nn

from minimind_ds.data.collate import MicroBatch
from minimind_ds.model.attention import DocumentBounds
from minimind_ds.model.transformer import Transformer


def summed_loss(model: Transformer, batch: MicroBatch) -> Tensor:
    """The cross-entropy, summed over the targets. Prompts and padding never reach the head."""
    hidden = model(batch.inputs, DocumentBounds(batch.positions, batch.offsets))  # [rows, length, hidden size]
    at_targets = hidden.flatten(0, 1).index_select(0, batch.target_indices)  # [targets, hidden size]
    return model.lm_head(at_targets, batch.targets)


class WithLoss(nn.Module):
    """What DeepSpeed wraps, so that the loss is computed inside the engine's forward pass."""

    def __init__(self, model: Transformer) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: MicroBatch) -> Tensor:
        return summed_loss(self.model, batch)
