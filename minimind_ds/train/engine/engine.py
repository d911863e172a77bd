"""The DeepSpeed engine, with its state as whole tensors that depend on neither rank count nor ZeRO stage."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from minimind_ds.config.compression import Compression
from minimind_ds.config.precision import Precision, has_fp32_weights
from minimind_ds.data.sample.collate import MicroBatch
from minimind_ds.model.layers import Weights, saved_tensors
from minimind_ds.model.transformer import Transformer
from minimind_ds.objectives.objective import Objective
from minimind_ds.recipe.recipe import Recipe
from minimind_ds.runtime import device as devices
from minimind_ds.runtime.cluster import Cluster
from minimind_ds.runtime.routes import transfer
from minimind_ds.train.engine import zero_internals
from minimind_ds.train.engine.exchange import Exchange
from minimind_ds.train.engine.graphed_pass import GraphedPass
from minimind_ds.train.engine.optimizer import AVERAGE, ShardOptimizer
from minimind_ds.train.engine.ownership import dealt_out, parameter_groups
from minimind_ds.train.engine.traffic import Traffic
from minimind_ds.train.engine.zero_internals import ShardSlice

MASTER = "master"  # among the moments, with compression: the exact weights, which the model's own follow


class WithObjective(nn.Module):
    """What DeepSpeed wraps. Autocast and ZeRO's hooks act only inside its forward pass, so the loss is taken there."""

    def __init__(self, model: Transformer, objective: Objective, padding: list[nn.Parameter]) -> None:
        super().__init__()
        self.padding = nn.ParameterList(padding)
        self.model = model
        self.objective = objective

    def forward(self, batch: MicroBatch) -> dict[str, Tensor]:
        return self.objective.sums_with_balance(self.model, batch)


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
        compression: Compression | None = None,
        warn: Callable[[str], None] = lambda message: None,
    ) -> None:
        """With no `compression`, ranks use DeepSpeed's own collectives in place of our `Exchange`."""
        import deepspeed

        zero_internals.prepare_deepspeed(cluster.device)
        self._model = model
        self._objective = objective
        self._cluster = cluster
        self.traffic = Traffic(cluster.device)
        groups, padding = (
            dealt_out(model, cluster.routes.node_by_node) if compression else (parameter_groups(model), [])
        )
        self._optimizer = ShardOptimizer(model, groups, recipe, muon_dtype)
        self._deepspeed, *_ = deepspeed.initialize(
            model=WithObjective(model, objective, padding), optimizer=self._optimizer, config=copy.deepcopy(config)
        )
        self._norm = zero_internals.GradientNorm(self._deepspeed)
        # Coalescing sums in the weights' own type, so it is exact only with fp32 weights.
        self._coalesces = has_fp32_weights(precision)
        # Then no collective runs between micro-batches, and a rank may change its own number of them.
        self.ranks_run_freely = self._coalesces and self._deepspeed.zero_optimization_stage() < 3
        if self.ranks_run_freely:
            zero_internals.skip_idle_work(self._deepspeed, reduces=cluster.size > 1 and not compression)
        self._exchange: Exchange | None = None
        self._rounds_weights = compression not in (None, "none")  # then they differ a little from the masters
        if compression:
            shards = zero_internals.Shards(self._deepspeed)
            self._exchange = Exchange(model, shards, cluster, compression, devices.DTYPES[precision], self.traffic)
            self._optimizer.after_group = self._exchange.after_update_of
        elif cluster.size > 1:
            zero_internals.watch_collectives(self.traffic.waiting, self.traffic.add)
        self._trainable = [saved for saved in saved_tensors(model) if saved.trainable]
        self._frozen = [saved for saved in saved_tensors(model) if not saved.trainable]
        self._frozen_weights: Weights = {}  # in fp32 on the host, where the model's own are 16-bit or sharded
        self._slices = zero_internals.shard_slices(self._deepspeed, self._trainable)
        counts = zip(*cluster.gather([part.count for part in self._slices]), strict=True)
        self._counts = {part.name: dict(enumerate(own)) for part, own in zip(self._slices, counts, strict=True)}
        divided = {part.name for part in self._slices if max(self._counts[part.name].values()) < part.shape.numel()}
        self._optimizer.attach(self._slices, divided)
        self._graphed: GraphedPass | None = None
        if model.path.cuda_graphs:
            self._graphed = GraphedPass(
                self._pass, [one for group in parameter_groups(model).values() for one in group], warn
            )
            self._optimizer.use_cuda_graphs(warn)

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """This goes around a step's calls of `accumulate`. Afterwards the gradient has been reduced over the ranks."""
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
            if self._exchange:
                self._exchange.finish_gradient()

    def accumulate(self, batch: MicroBatch, denominator: int, is_last: bool) -> dict[str, Tensor]:
        """Add the gradient of this batch's summed loss over the step's `denominator`. Returns the objective's sums."""
        self._deepspeed.set_gradient_accumulation_boundary(is_last)
        # DeepSpeed's own reduction averages over the ranks, where we want their sum.
        factor = (1 if self._exchange else self._cluster.size) / denominator
        if self._graphed:
            return self._graphed(batch, factor, is_last)
        return self._pass(batch.to(self._cluster.device), factor, is_last)

    def _pass(self, batch: MicroBatch, factor: Tensor | float, is_last: bool = False) -> dict[str, Tensor]:
        sums = self._deepspeed(batch)
        loss = self._objective.total_loss(sums) * factor
        with self._exchange.backward_pass(is_last) if self._exchange else nullcontext():
            self._deepspeed.backward(loss, scale_wrt_gas=False)
        return {name: value.detach() for name, value in sums.items()}

    def drop_cuda_graph(self) -> None:
        """Frees the memory that the graph of a pass holds. Passes are launched kernel by kernel from now on."""
        self._graphed = None

    def take_peak_memory(self) -> int:
        """Returns the most bytes that were in use since the last call."""
        return max(devices.take_peak_memory(self._cluster.device), self._graphed.peak_memory if self._graphed else 0)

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
        self.await_weights()
        self._norm.provide(squared_norm)
        self._optimizer.rate = rate
        self._optimizer.updates_done = updates_done
        self._deepspeed.set_gradient_accumulation_boundary(True)
        self._deepspeed.step()
        return float(self._deepspeed.get_global_grad_norm()) if self._deepspeed.was_step_applied() else None

    def await_weights(self) -> None:
        """Take in what is still on its way of the last update. Every rank must call."""
        if self._exchange:
            self._exchange.await_weights()

    @torch.no_grad()
    def take_average(self) -> None:
        """Replace the weights with their running average, after at least one update."""
        for shard in {part.shard for part in self._slices}:
            shard.copy_(self._optimizer.state[shard][AVERAGE])
        if not self._exchange:
            zero_internals.publish_masters(self._deepspeed)
            return
        self.await_weights()
        for saved, part in zip(self._trainable, self._slices, strict=True):
            saved.view(saved.parameter).copy_(self._whole(part, part.shard))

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
        frozen = self._frozen_weights or {saved.name: saved.view(saved.parameter).cpu() for saved in self._frozen}
        return self.trainable_weights() | frozen

    def trainable_weights(self) -> Weights:
        """Returns what `weights` does, without the frozen ones."""
        if self._exchange:
            self.await_weights()
            return {saved.name: saved.view(saved.parameter).to("cpu", copy=True) for saved in self._trainable}
        return {part.name: self._whole(part, part.shard).cpu() for part in self._slices}

    def tensor_names(self) -> list[str]:
        """Returns the names of all that `weights` and `moments` give."""
        weights = [part.name for part in self._slices] + [saved.name for saved in self._frozen]
        return weights + [name for name, _, _ in self._moments()]

    def model_copy(self) -> Transformer:
        """The whole model in fp32, which each rank can run by itself at any stage. Every rank must call."""
        self.await_weights()
        if self.ranks_run_freely:  # each rank holds all weights in fp32, so the copy can share them
            model = self._model.sharing_copy()
        else:  # by way of the host, so that the device never holds two copies
            model = Transformer(self._model.shape, self.weights(), self._cluster.device, self._model.lora)
        # The copy runs too little to repay a second compilation.
        model.use(self._model.path.uncompiled())
        return model

    @torch.no_grad()
    def moments(self) -> Weights:
        """The optimizer's state, on rank 0. Every rank must call."""
        self.await_weights()
        masters = [(f"{part.name}.{MASTER}", part, part.shard) for part in self._slices if self._rounds_weights]
        moments = {}
        for name, part, like_shard in (*self._moments(), *masters):
            whole = part.in_shard(like_shard).detach().to(self._cluster.device, copy=True)
            if self._cluster.size > 1:
                coming = self._counts[part.name] if self._cluster.is_leader else {}
                whole = transfer(whole, {0: len(whole)}, coming).wait()
            if self._cluster.is_leader:
                moments[name] = whole.view(part.shape).cpu()
        return moments

    @torch.no_grad()
    def load(self, tensors: Weights, loss_scaler: dict[str, float]) -> None:
        """Take weights and moments from rank 0; the other ranks pass none. With no moments, they start at zero."""
        import deepspeed

        self.await_weights()
        present = self._cluster.gather(set(tensors))[0]
        for saved, part in zip(self._trainable, self._slices, strict=True):
            exact = f"{part.name}.{MASTER}" if f"{part.name}.{MASTER}" in present else part.name
            whole = self._from_leader(tensors.get(exact), part.shape)
            part.in_shard(part.shard).copy_(part.in_whole(whole))
            if self._rounds_weights and exact != part.name:
                whole = self._from_leader(tensors.get(part.name), part.shape)
            if self._exchange:
                saved.view(saved.parameter).copy_(whole)
        for name, part, like_shard in self._moments():
            if name in present:
                part.in_shard(like_shard).copy_(part.in_whole(self._from_leader(tensors.get(name), part.shape)))
            else:
                part.in_shard(like_shard).zero_()
        for saved in self._frozen:
            whole = self._from_leader(tensors.get(saved.name), saved.shape)
            if not self.ranks_run_freely:
                self._frozen_weights[saved.name] = whole.cpu()
            with deepspeed.zero.GatheredParameters(saved.parameter, modifier_rank=0):
                saved.view(saved.parameter).copy_(whole)
        if not self._exchange:
            zero_internals.publish_masters(self._deepspeed)
        self.restore_loss_scaler(loss_scaler)

    def close(self) -> None:
        """Leave the process as it was, for a later run."""
        self.drop_cuda_graph()
        if self._exchange:
            self._exchange.close()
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
