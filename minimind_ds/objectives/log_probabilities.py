"""What a model makes of a micro-batch's targets."""

from __future__ import annotations

import torch
from torch import Tensor

from minimind_ds.config.batch import IGNORE
from minimind_ds.data.sample.collate import MicroBatch
from minimind_ds.model.attention import DocumentBounds, SharedPrompts
from minimind_ds.model.transformer import Transformer


def states_at_targets(model: Transformer, batch: MicroBatch) -> Tensor:
    """Returns the last hidden states where there is a target, [targets, hidden size]."""
    prompts = SharedPrompts(*batch.prompts) if batch.prompts else None
    bounds = DocumentBounds(batch.positions, batch.offsets, batch.style.span, prompts)
    keys = batch.dropout_keys if torch.is_grad_enabled() else None  # a teacher gets no dropout
    hidden = model.forward(batch.inputs, bounds, batch.style.dropout, keys)
    return hidden.flatten(0, 1).index_select(0, batch.target_indices)


def kl_divergence(first: Tensor, second: Tensor, targets: Tensor) -> Tensor:
    """Returns KL(first || second) for each token that has a target. Both are [tokens, vocabulary] log-probabilities."""
    return (first.exp() * (first - second)).sum(-1) * (targets != IGNORE)


def target_log_probabilities(model: Transformer, batch: MicroBatch, temperature: float = 1.0) -> Tensor:
    """The log-probability of each of `batch.targets`, in fp32, and 0 for the filler at their end.

    It works under every ZeRO stage, and never holds the logits of the whole batch.
    """
    return model.lm_head.log_probabilities(states_at_targets(model, batch), batch.targets, temperature)
