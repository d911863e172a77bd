"""The DeepSpeed engine, with its state as whole tensors that depend on neither rank count nor ZeRO stage."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from minimind_ds.config.precision import Precision, has_fp32_weights
from minimind_ds.config.recipe import Recipe
from minimind_ds.model.folder import Weights
from minimind_ds.model.transformer import Transformer
from minimind_ds.train import zero_internals
from minimind_ds.train.cluster import Cluster
from minimind_ds.train.device import DTYPES
from minimind_ds.train.optimizer import ShardOptimizer
from minimind_ds.train.zero_internals import Fragment


class Engine:
    def __init__(
        self, model: Transformer, config: dict[str, Any], recipe: Recipe, precision: Precision, cluster: Cluster
    ) -> None:
        import deepspeed

        zero_internals.prepare_deepspeed(cluster.device)
        self.model, self.cluster, self._linear = model, cluster, F.linear
        # fp16 has too little range for an unnormalised update.
        matmul_dtype = torch.bfloat16 if DTYPES[precision] == torch.bfloat16 else torch.float32
        self.optimizer = ShardOptimizer(model, recipe, model.shape.hidden_size, matmul_dtype)
        self.deepspeed, *_ = deepspeed.initialize(model=model, optimizer=self.optimizer, config=copy.deepcopy(config))
        # Coalescing sums in the weights' own type, so it is exact only with fp32 weights.
        self.coalesces = has_fp32_weights(precision)
        # Then no collective runs between micro-batches, and a rank may change its own number of them.
        self.ranks_run_freely = self.coalesces and self.deepspeed.zero_optimization_stage() < 3
        self.fragments = zero_internals.fragments(self.deepspeed)
        partial = {fragment.name for fragment in self.fragments if 0 < fragment.count < fragment.shape.numel()}
        self.optimizer.attach(self.fragments, set().union(*cluster.gather(partial)))

    def _moments(self) -> Iterator[tuple[str, Fragment, Tensor]]:
        for fragment in self.fragments:
            for moment in self.optimizer.moment_names(fragment):
                yield f"{fragment.name}.{moment}", fragment, self.optimizer.state[fragment.flat][moment]

    def _whole(self, fragment: Fragment, like_flat: Tensor) -> Tensor:
        whole = torch.zeros(fragment.shape, device=self.cluster.device)
        fragment.of(whole).copy_(fragment.within(like_flat))
        if self.cluster.size > 1:
            dist.all_reduce(whole.view(torch.int32))  # as integers, so that every bit survives, even of -0.0
        return whole.cpu()

    def weights(self) -> Weights:
        """The fp32 weights, on every rank."""
        return {fragment.name: self._whole(fragment, fragment.flat) for fragment in self.fragments}

    def moments(self) -> Weights:
        """The optimizer's state, on rank 0. Every rank must call."""
        wholes = ((name, self._whole(fragment, flat)) for name, fragment, flat in self._moments())
        return {name: whole for name, whole in wholes if self.cluster.is_leader}

    def load(self, tensors: Weights, loss_scaler: dict[str, float]) -> None:
        """Take weights and moments from rank 0; the other ranks pass none. Moments that it lacks start at zero."""
        masters = ((fragment.name, fragment, fragment.flat) for fragment in self.fragments)
        for name, fragment, flat in (*masters, *self._moments()):
            whole = tensors[name] if name in tensors else torch.zeros(fragment.shape)
            whole = whole.to(self.cluster.device).contiguous()
            if self.cluster.size > 1:
                dist.broadcast(whole, 0)
            fragment.within(flat).copy_(fragment.of(whole))
        zero_internals.publish_masters(self.deepspeed)
        zero_internals.restore_loss_scaler(self.deepspeed, loss_scaler)

    def loss_scaler(self) -> dict[str, float]:
        return zero_internals.loss_scaler(self.deepspeed)

    def update(self, rate: float, updates_done: int) -> float | None:
        """Apply the accumulated gradient. Returns its norm before clipping, or None if it was not finite."""
        self.optimizer.rate, self.optimizer.updates_done = rate, updates_done
        self.deepspeed.set_gradient_accumulation_boundary(True)
        self.deepspeed.step()
        return float(self.deepspeed.get_global_grad_norm()) if self.deepspeed.was_step_applied() else None

    def close(self) -> None:
        self.deepspeed.destroy()
        # Stage 3 swaps in its own for the whole process, which would break up the compiled blocks of later runs.
        F.linear = self._linear
