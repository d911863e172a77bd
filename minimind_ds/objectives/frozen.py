"""Models that an objective consults and never trains: a reference, or a teacher."""

from __future__ import annotations

import torch
from torch import Tensor

from minimind_ds.data.sample.collate import MicroBatch
from minimind_ds.model.adapters import adapters_off
from minimind_ds.model.transformer import Transformer
from minimind_ds.objectives.objective import FrozenModel, states_at_targets


class SeparateModel:
    """A whole copy on each rank, outside the engine, so no ZeRO stage can shard or lose it."""

    def __init__(self, model: Transformer) -> None:
        self.model = model.requires_grad_(False)

    @torch.no_grad()
    def at_targets(self, policy: Transformer, batch: MicroBatch) -> tuple[Transformer, Tensor]:
        if (self.model.path, self.model.device) != (policy.path, policy.device):
            self.model.to(policy.device).use(policy.path)
        # Its weights stay in fp32. Beside a policy with 16-bit weights, autocast gives it the same arithmetic.
        dtype = policy.model.norm.weight.dtype
        if dtype == torch.float32:
            return self.model, states_at_targets(self.model, batch)[0]
        with torch.autocast(policy.device.type, dtype):
            return self.model, states_at_targets(self.model, batch)[0]


class WithoutAdapters:
    """Under LoRA the model before training is still there, beneath the adapters."""

    @torch.no_grad()
    def at_targets(self, policy: Transformer, batch: MicroBatch) -> tuple[Transformer, Tensor]:
        with adapters_off(policy):
            return policy, states_at_targets(policy, batch)[0]


@torch.no_grad()
def log_probabilities(frozen: FrozenModel, policy: Transformer, batch: MicroBatch, temperature: float = 1.0) -> Tensor:
    """[targets]: of each target, by the frozen model."""
    model, states = frozen.at_targets(policy, batch)
    return model.lm_head.log_probabilities(states, batch.targets, temperature)


def summed_cross_entropy(frozen: FrozenModel | None, policy: Transformer, batch: MicroBatch) -> Tensor:
    """Of both models together. Unlike a loss over pairs or groups, it is the same in any order of the segments."""
    by_frozen = log_probabilities(frozen, policy, batch).sum() if frozen else 0.0
    return -by_frozen - policy.lm_head.log_probabilities(states_at_targets(policy, batch)[0], batch.targets).sum()
