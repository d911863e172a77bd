"""Models that an objective consults and never trains: a reference, or a teacher."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from minimind_ds.data.sample.collate import MicroBatch
from minimind_ds.model.adapters import adapters_off
from minimind_ds.model.layers import Weights, saved_tensors
from minimind_ds.model.shape import ModelShape
from minimind_ds.model.transformer import Transformer
from minimind_ds.objectives.log_probabilities import states_at_targets
from minimind_ds.runtime.cluster import Cluster


class FrozenModel(ABC):
    """It computes the way that the `policy` in training does, so that two equal models give equal numbers."""

    @abstractmethod
    def at_targets(self, policy: Transformer, batch: MicroBatch) -> tuple[Transformer, Tensor]:
        """The model whose head to use, and its last hidden states [targets, hidden size]."""

    @torch.no_grad()
    def log_probabilities(self, policy: Transformer, batch: MicroBatch, temperature: float = 1.0) -> Tensor:
        """Returns what `target_log_probabilities` does, by this model."""
        model, states = self.at_targets(policy, batch)
        return model.lm_head.log_probabilities(states, batch.targets, temperature)


class SeparateModel(FrozenModel):
    """A whole copy on each rank, outside the engine, so no ZeRO stage can shard or lose it."""

    def __init__(self, model: Transformer) -> None:
        self.model = model.requires_grad_(False)

    @classmethod
    def on_every_rank(cls, shape: ModelShape, read: Callable[[], Weights], cluster: Cluster) -> SeparateModel:
        """Only rank 0's disk needs the weights."""
        model = Transformer(shape, cluster.run_on_all(lambda: read() if cluster.is_leader else None))
        for saved in saved_tensors(model):
            cluster.broadcast(saved.view(saved.parameter))
        return cls(model)

    @torch.no_grad()
    def at_targets(self, policy: Transformer, batch: MicroBatch) -> tuple[Transformer, Tensor]:
        if (self.model.path, self.model.device) != (policy.path, policy.device):
            self.model.to(policy.device).use(policy.path)
        # Its weights stay in fp32. Beside a policy with 16-bit weights, autocast gives it the same arithmetic.
        dtype = policy.model.norm.weight.dtype
        if dtype == torch.float32:
            return self.model, states_at_targets(self.model, batch)
        with torch.autocast(policy.device.type, dtype):
            return self.model, states_at_targets(self.model, batch)


class WithoutAdapters(FrozenModel):
    """Under LoRA the model before training is still there, beneath the adapters."""

    @torch.no_grad()
    def at_targets(self, policy: Transformer, batch: MicroBatch) -> tuple[Transformer, Tensor]:
        with adapters_off(policy), policy.recording_routings():  # these are not the policy's routings
            return policy, states_at_targets(policy, batch)
