"""AdamW and Muon on ZeRO's flat shards.

DeepSpeed hands the optimizer a gradient that is already reduced, unscaled, checked and clipped. So Muon gets
the true gradient norm, and clipping does not shrink its update. Its momentum is sharded like Adam's moments.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from minimind_ds.model import adapters
from minimind_ds.model.layers import Role
from minimind_ds.model.transformer import Transformer
from minimind_ds.recipe.optimizers import ADAM_MOMENTS, OPTIMIZERS
from minimind_ds.recipe.recipe import Recipe
from minimind_ds.runtime.cuda_graph import are_close, replayed
from minimind_ds.train.engine.muon import orthogonalise
from minimind_ds.train.engine.ownership import Groups
from minimind_ds.train.engine.zero_internals import ShardSlice

ADAMW_UPDATE_RMS = 0.2
QUERIES_AND_KEYS = ("q_proj.weight", "k_proj.weight")
MAX_STACK_ELEMENTS = 1 << 24
STACK_ELEMENTS_PER_CPU_THREAD = 1 << 20  # so that a stack stays in the cache
AVERAGE = "average"


def _stacks(slices: list[ShardSlice], device: torch.device) -> list[list[ShardSlice]]:
    """Matrices of one shape are orthogonalised together, up to a bound on the memory that takes."""
    by_shape: dict[torch.Size, list[ShardSlice]] = defaultdict(list)
    for part in slices:
        by_shape[part.shape].append(part)
    stacks, most_elements = [], MAX_STACK_ELEMENTS
    if device.type == "cpu":
        most_elements = min(most_elements, STACK_ELEMENTS_PER_CPU_THREAD * torch.get_num_threads())
    for shape, alike in by_shape.items():
        height = max(1, most_elements // shape.numel())
        stacks += [alike[start : start + height] for start in range(0, len(alike), height)]
    return stacks


class ShardOptimizer(torch.optim.Optimizer):
    """One group for each role. DeepSpeed replaces a group's parameters with this rank's flat fp32 shard of them."""

    def __init__(self, model: Transformer, groups: Groups, recipe: Recipe, muon_dtype: torch.dtype) -> None:
        super().__init__([{"params": members, "role": role} for role, members in groups.items()], {"lr": recipe.lr})
        self.recipe = recipe
        self.muon_dtype = muon_dtype
        self.device = model.device  # with offload the shards are on the host, but Muon's matmuls stay here
        if recipe.muon_lr:
            self.muon_factor = recipe.muon_lr / recipe.lr
        else:  # give Muon's update the size of AdamW's, so that one --lr suits both
            self.muon_factor = ADAMW_UPDATE_RMS * math.sqrt(model.shape.hidden_size)
        self._hidden_size = model.shape.hidden_size
        self.rate = recipe.lr
        self.updates_done = 0
        self.after_group: Callable[[Role], None] = lambda role: None
        self._warn_of_graphs: Callable[[str], None] | None = None
        self._graphs: dict[Tensor, tuple[Tensor, Callable[[], list[Tensor]]]] = {}

    def use_cuda_graphs(self, warn: Callable[[str], None]) -> None:
        """Replay Muon's hundred or so small kernels in one launch."""
        self._warn_of_graphs = warn

    def moment_names(self, role: Role) -> tuple[str, ...]:
        """The state that is kept for each weight of a role."""
        moments = OPTIMIZERS[self.recipe.optimizer].matrix_moments if role == "matrices" else ADAM_MOMENTS
        return (*moments, AVERAGE) if self.recipe.average_weights else moments

    def attach(self, slices: list[ShardSlice], divided: set[str]) -> None:
        """Learn how ZeRO has cut the weights. `divided` names the tensors that no single rank holds whole."""
        self._divided: dict[Tensor, list[ShardSlice]] = defaultdict(list)
        owned: dict[Tensor, list[ShardSlice]] = defaultdict(list)
        for part in slices:
            if not self.state[part.shard]:
                self.state[part.shard] = {name: torch.zeros_like(part.shard) for name in self.moment_names(part.role)}
            if part.name in divided:
                self._divided[part.shard].append(part)
            if part.count:
                owned[part.shard].append(part)
        # Each rank orthogonalises only the matrices that it owns a part of.
        self._stacks = {shard: _stacks(parts, self.device) for shard, parts in owned.items()}

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        """DeepSpeed calls this for one group at a time."""
        for group in self.param_groups:
            decay = 0.0 if group["role"] == "norms" else self.recipe.weight_decay
            for shard in group["params"]:
                if "momentum" in self.state[shard]:
                    self._muon(shard, shard.grad, decay)
                else:
                    factor = self.recipe.embedding_rate_factor if group["role"] == "embeddings" else 1.0
                    self._adamw(shard, shard.grad, self.rate * factor, decay / factor)
                if self.recipe.average_weights:
                    # The weights after update n count n times (Shamir and Zhang, 2013).
                    self.state[shard][AVERAGE].lerp_(shard, 2 / (2 + self.updates_done))
            self.after_group(group["role"])

    def _adamw(self, shard: Tensor, gradient: Tensor, rate: float, decay: float) -> None:
        state = self.state[shard]
        adamw(
            params=[shard],
            grads=[gradient],
            exp_avgs=[state["exp_avg"]],
            exp_avg_sqs=[state["exp_avg_sq"]],
            max_exp_avg_sqs=[],
            state_steps=[torch.full((), float(self.updates_done), device=shard.device)],
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=self.recipe.beta1,
            beta2=self.recipe.beta2,
            eps=self.recipe.eps,
            lr=rate,
            weight_decay=decay,
        )

    def _muon(self, shard: Tensor, gradient: Tensor, decay: float) -> None:
        beta = self.recipe.momentum
        momentum = self.state[shard]["momentum"].lerp_(gradient, 1 - beta)
        # Nesterov's look-ahead. The gradient's buffer holds it, and then, matrix by matrix, the update.
        if self._warn_of_graphs:
            update = self._by_graph(shard, gradient, momentum)
        else:
            update = gradient.lerp_(momentum, beta).to(self.device, non_blocking=True)
            update = gradient.copy_(self._orthogonalised(shard, update))  # with offload, back to the host
        shard.mul_(1 - self.rate * decay).sub_(update, alpha=self.rate * self.muon_factor)

    def _by_graph(self, shard: Tensor, gradient: Tensor, momentum: Tensor) -> Tensor:
        assert self._warn_of_graphs
        if shard not in self._graphs:
            look_ahead = gradient.lerp(momentum, self.recipe.momentum)

            def work() -> list[Tensor]:
                return [self._orthogonalised(shard, look_ahead.clone())]

            self._graphs[shard] = look_ahead, replayed("Muon", work, are_close, self._warn_of_graphs) or work
        look_ahead, replay = self._graphs[shard]
        torch.lerp(gradient, momentum, self.recipe.momentum, out=look_ahead)
        return replay()[0]

    def _orthogonalised(self, shard: Tensor, update: Tensor) -> Tensor:
        """Changes `update` in place, and returns it."""
        assembled = self._assemble(self._divided[shard], update)
        for stack in self._stacks.get(shard, []):
            rows, columns = stack[0].shape
            places = [part.in_shard(update) for part in stack]
            flat = torch.stack([assembled.get(part.name, place) for part, place in zip(stack, places, strict=True)])
            flat = orthogonalise(flat.view(len(stack), rows, columns), self.muon_dtype).flatten(1)
            # Of a divided matrix, this rank takes only its own part.
            own = [part.in_whole(row) if part.name in assembled else row for part, row in zip(stack, flat, strict=True)]
            torch._foreach_copy_(places, own)
            tallness = math.sqrt(max(1, rows / columns))  # as in Jordan's Muon: the update's RMS is 1 / sqrt(columns)
            factors = [tallness * self._rate_factor(part) for part in stack]
            if set(factors) != {1.0}:
                torch._foreach_mul_(places, factors)
        return update

    def _rate_factor(self, part: ShardSlice) -> float:
        if part.name.endswith(adapters.B):  # it has only the rank's columns, which would make its update far larger
            return math.sqrt(part.shape[1] / self._hidden_size)
        return self.recipe.query_key_rate_factor if part.name.endswith(QUERIES_AND_KEYS) else 1.0

    def _assemble(self, divided: list[ShardSlice], like_shard: Tensor) -> dict[str, Tensor]:
        """Whole, flat copies of the matrices that straddle shards, where `ownership` has not dealt them out whole."""
        if not divided:
            return {}
        import deepspeed

        sizes = [part.shape.numel() for part in divided]
        buffer = torch.zeros(sum(sizes), device=self.device)
        wholes = dict(zip((part.name for part in divided), buffer.split(sizes), strict=True))
        for part in divided:
            part.in_whole(wholes[part.name]).copy_(part.in_shard(like_shard))
        deepspeed.comm.all_reduce(buffer)
        return wholes
