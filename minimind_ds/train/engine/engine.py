"""The DeepSpeed engine, with its state as whole tensors that depend on neither rank count nor ZeRO stage."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from minimind_ds.config.precision import Precision, has_fp32_weights
from minimind_ds.data.sample.collate import MicroBatch
from minimind_ds.model.layers import Weights, saved_tensors
from minimind_ds.model.transformer import Transformer
from minimind_ds.objectives.objective import Objective
from minimind_ds.recipe.recipe import Recipe
from minimind_ds.runtime.cluster import Cluster
from minimind_ds.train.engine import zero_internals
from minimind_ds.train.engine.optimizer import AVERAGE, ShardOptimizer
from minimind_ds.train.engine.zero_internals import ShardSlice


class _WithObjective(nn.Module):
    """What DeepSpeed wraps. Autocast and ZeRO's hooks act only inside its forward pass, so the loss is taken there."""

    def __init__(self, model: Transformer, objective: Objective) -> None:
        super().__init__()
        self.model = model
        self.objective = objective

    def forward(self, batch: MicroBatch) -> dict[str, Tensor]:
        return self.objective.sums(self.model, batch)


class Engine:
    """Accumulates micro-batches' gradients, and updates the weights with their sum."""

    def __init__(
        self,
        model: Transformer,
        objective: Objective,
        config: dict[str, Any],
        recipe: Recipe,
        precision: Precision,
        cluster: Cluster,
        muon_dtype: torch.dtype = torch.float32,
    ) -> None:
        import deepspeed

        zero_internals.prepare_deepspeed(cluster.device)
        self._model = model
        self._objective = objective
        self._cluster = cluster
        self._optimizer = ShardOptimizer(model, recipe, muon_dtype)
        self._deepspeed, *_ = deepspeed.initialize(
            model=_WithObjective(model, objective), optimizer=self._optimizer, config=copy.deepcopy(config)
        )
        self._norm = zero_internals.GradientNorm(self._deepspeed)
        # Coalescing sums in the weights' own type, so it is exact only with fp32 weights.
        self._coalesces = has_fp32_weights(precision)
        # Then no collective runs between micro-batches, and a rank may change its own number of them.
        self.ranks_run_freely = self._coalesces and self._deepspeed.zero_optimization_stage() < 3
        if self.ranks_run_freely:
            zero_internals.skip_idle_work(self._deepspeed)
        trainable = [saved for saved in saved_tensors(model) if saved.trainable]
        self._frozen = [saved for saved in saved_tensors(model) if not saved.trainable]
        self._frozen_weights: Weights = {}  # in fp32 on the host, where the model's own are 16-bit or sharded
        self._slices = zero_internals.shard_slices(self._deepspeed, trainable)
        divided = {part.name for part in self._slices if 0 < part.count < part.shape.numel()}
        self._optimizer.attach(self._slices, set().union(*cluster.gather(divided)))

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Around a step's calls of `accumulate`. Afterwards the gradient has been reduced over the ranks."""
        if not self._coalesces:
            yield
            return
        with self._deepspeed.coalesce_grad_reduction():
            try:
                yield
            except BaseException:
                # Leaving the block reduces what there is, while the other ranks may be in another collective.
                self.discard_gradient()
                raise

    def accumulate(self, batch: MicroBatch, denominator: int, is_last: bool) -> dict[str, Tensor]:
        """Add the gradient of this batch's summed loss over the step's `denominator`. Returns the objective's sums."""
        self._deepspeed.set_gradient_accumulation_boundary(is_last)
        sums = self._deepspeed(batch.to(self._cluster.device))
        # DeepSpeed averages over the ranks, where we want their sum.
        loss = self._objective.total_loss(sums) * (self._cluster.size / denominator)
        self._deepspeed.backward(loss, scale_wrt_gas=False)
        return {name: value.detach() for name, value in sums.items()}

    def set_gradient_checkpointing(self, enabled: bool) -> None:
        """Whether activations are computed again in the backward pass, instead of kept."""
        self._model.gradient_checkpointing = enabled

    def discard_gradient(self) -> None:
        """Forget what this rank has accumulated. Right only while `ranks_run_freely`, inside `accumulating`."""
        self._deepspeed.zero_grad()

    def squared_norm(self) -> Tensor:
        """This rank's term of the sum that `update` takes."""
        return self._norm.local_square()

    def update(self, rate: float, updates_done: int, squared_norm: float) -> float | None:
        """Apply the accumulated gradient. Returns its norm before clipping, or None if it was not finite."""
        self._norm.provide(squared_norm)
        self._optimizer.rate = rate
        self._optimizer.updates_done = updates_done
        self._deepspeed.set_gradient_accumulation_boundary(True)
        self._deepspeed.step()
        return float(self._deepspeed.get_global_grad_norm()) if self._deepspeed.was_step_applied() else None

    @torch.no_grad()
    def take_average(self) -> None:
        """Replace the weights with their running average, after at least one update."""
        for shard in {part.shard for part in self._slices}:
            shard.copy_(self._optimizer.state[shard][AVERAGE])
        zero_internals.publish_masters(self._deepspeed)

    def loss_scaler(self) -> dict[str, float]:
        """The state of fp16's loss scale. Empty unless the scale is dynamic."""
        return zero_internals.loss_scaler(self._deepspeed)

    def restore_loss_scaler(self, saved: dict[str, float]) -> None:
        """Go back to what `loss_scaler` gave."""
        zero_internals.restore_loss_scaler(self._deepspeed, saved)

    def loss_scale_can_fall(self) -> bool:
        """Whether an overflow would lower fp16's loss scale."""
        return zero_internals.loss_scale_can_fall(self._deepspeed)

    def weights(self) -> Weights:
        """The fp32 weights, trainable and frozen, on every rank's host."""
        frozen = self._frozen_weights or {saved.name: saved.view(saved.layer.weight).cpu() for saved in self._frozen}
        return self.trainable_weights() | frozen

    def trainable_weights(self) -> Weights:
        """As `weights`, without the frozen ones."""
        return {part.name: self._whole(part, part.shard).cpu() for part in self._slices}

    def tensor_names(self) -> list[str]:
        """Of all that `weights` and `moments` give."""
        weights = [part.name for part in self._slices] + [saved.name for saved in self._frozen]
        return weights + [name for name, _, _ in self._moments()]

    def model_copy(self) -> Transformer:
        """The whole model in fp32, which each rank can run by itself at any stage. Every rank must call."""
        shape, lora = self._model.shape, self._model.lora
        if self.ranks_run_freely:  # each rank holds all weights in fp32, so the copy can share them
            model = Transformer(shape, None, "meta", lora)
            model.load_state_dict(self._model.state_dict(), assign=True)
        else:  # by way of the host, so that the device never holds two copies
            model = Transformer(shape, self.weights(), self._cluster.device, lora)
        # The checked kernel, but not compiled: the copy runs too little to repay a second compilation.
        model.use(self._model.path.uncompiled())
        return model

    def moments(self) -> Weights:
        """The optimizer's state, on rank 0. Every rank must call."""
        moments = {}
        for name, part, like_shard in self._moments():
            whole = self._whole(part, like_shard)
            if self._cluster.is_leader:
                moments[name] = whole.cpu()
        return moments

    @torch.no_grad()
    def load(self, tensors: Weights, loss_scaler: dict[str, float]) -> None:
        """Take weights and moments from rank 0; the other ranks pass none. With no moments, they start at zero."""
        import deepspeed

        masters = [(part.name, part, part.shard) for part in self._slices]
        for name, part, like_shard in (*masters, *self._moments()):
            part.in_shard(like_shard).copy_(part.in_whole(self._from_leader(tensors.get(name), part.shape)))
        for saved in self._frozen:
            whole = self._from_leader(tensors.get(saved.name), saved.shape)
            if not self.ranks_run_freely:
                self._frozen_weights[saved.name] = whole.cpu()
            with deepspeed.zero.GatheredParameters(saved.layer.weight, modifier_rank=0):
                saved.view(saved.layer.weight).copy_(whole)
        zero_internals.publish_masters(self._deepspeed)
        self.restore_loss_scaler(loss_scaler)

    def close(self) -> None:
        """Leave the process as it was, for a later run."""
        zero_internals.destroy(self._deepspeed)

    def _from_leader(self, tensor: Tensor | None, shape: torch.Size) -> Tensor:
        whole = (torch.zeros(shape) if tensor is None else tensor).to(self._cluster.device).contiguous()
        if self._cluster.size > 1:
            dist.broadcast(whole, 0)
        return whole

    def _moments(self) -> Iterator[tuple[str, ShardSlice, Tensor]]:
        for part in self._slices:
            for moment in self._optimizer.moment_names(part.role):
                yield f"{part.name}.{moment}", part, self._optimizer.state[part.shard][moment]

    @torch.no_grad()
    def _whole(self, part: ShardSlice, like_shard: Tensor) -> Tensor:
        whole = torch.zeros(part.shape, device=self._cluster.device)
        part.in_whole(whole).copy_(part.in_shard(like_shard))
        if self._cluster.size > 1:
            dist.all_reduce(whole.view(torch.int32))  # as integers, so that every bit survives, even of -0.0
        return whole
