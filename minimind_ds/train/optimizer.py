"""AdamW and Muon on ZeRO's flat shards.

DeepSpeed hands the optimizer a gradient that is already reduced, unscaled, checked and clipped. So Muon gets
the true gradient norm, and clipping does not shrink its update. Its momentum is sharded like Adam's moments.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.adamw import adamw

from minimind_ds.config.recipe import Recipe
from minimind_ds.train.zero_internals import Fragment

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 5
ADAMW_UPDATE_RMS = 0.2
MAX_STACK_ELEMENTS = 1 << 24


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push the singular values of each matrix in a stack towards 1."""
    tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.mT if tall else matrices
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp_min(1e-12)
    a, b, c = NEWTON_SCHULZ
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


def role(name: str, dimensions: int) -> str:
    return "norms" if dimensions == 1 else "matrices" if ".layers." in name else "embeddings"


class ShardOptimizer(torch.optim.Optimizer):
    def __init__(self, model: nn.Module, recipe: Recipe, hidden_size: int, matmul_dtype: torch.dtype) -> None:
        groups: dict[str, list[nn.Parameter]] = {}
        for name, parameter in model.named_parameters():
            groups.setdefault(role(name, parameter.ndim), []).append(parameter)
        super().__init__([{"params": members, "role": name} for name, members in groups.items()], {"lr": recipe.lr})
        self.recipe, self.matmul_dtype = recipe, matmul_dtype
        self.compute_device = next(model.parameters()).device
        # Unless a JSON states Muon's own rate, its update is given the size of AdamW's, so that --lr suits both.
        self.muon_factor = recipe.muon_lr / recipe.lr if recipe.muon_lr else ADAMW_UPDATE_RMS * math.sqrt(hidden_size)
        self.rate, self.updates_done = recipe.lr, 0

    def moment_names(self, fragment: Fragment) -> tuple[str, ...]:
        uses_muon = self.recipe.optimizer == "muon" and role(fragment.name, len(fragment.shape)) == "matrices"
        return ("momentum",) if uses_muon else ("exp_avg", "exp_avg_sq")

    def attach(self, fragments: list[Fragment], divided: set[str]) -> None:
        """Learn how ZeRO has cut the parameters. `divided` names those that no single rank holds whole."""
        self.fragments, self.divided = fragments, divided
        for fragment in fragments:
            if not self.state[fragment.flat]:
                moments = {name: torch.zeros_like(fragment.flat) for name in self.moment_names(fragment)}
                self.state[fragment.flat] = moments

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            decay = 0.0 if group["role"] == "norms" else self.recipe.weight_decay
            for flat in group["params"]:
                update = self._muon if "momentum" in self.state[flat] else self._adamw
                update(flat, decay)

    def _adamw(self, flat: Any, decay: float) -> None:
        state, recipe = self.state[flat], self.recipe
        count = torch.full((), float(self.updates_done), device=flat.device)
        adamw(
            *([flat], [flat.grad], [state["exp_avg"]], [state["exp_avg_sq"]], [], [count]),
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=recipe.beta1,
            beta2=recipe.beta2,
            eps=recipe.eps,
            lr=self.rate,
            weight_decay=decay,
        )

    def _muon(self, flat: Any, decay: float) -> None:
        momentum = self.state[flat]["momentum"].lerp_(flat.grad, 1 - self.recipe.momentum)
        nesterov = flat.grad.lerp_(momentum, self.recipe.momentum)
        members = [fragment for fragment in self.fragments if fragment.flat is flat]
        whole = self._assemble([fragment for fragment in members if fragment.name in self.divided], nesterov)
        flat.mul_(1 - self.rate * decay)
        # Each rank orthogonalises only the matrices that it owns a part of, those of one shape together.
        by_shape: dict[torch.Size, list[Fragment]] = {}
        for fragment in members:
            if fragment.count:
                by_shape.setdefault(fragment.shape, []).append(fragment)
        for shape, alike in by_shape.items():
            rate = self.rate * self.muon_factor * math.sqrt(max(1, shape[0] / shape[1]))
            stack_size = max(1, MAX_STACK_ELEMENTS // shape.numel())
            for start in range(0, len(alike), stack_size):
                stack = alike[start : start + stack_size]
                inputs = [whole.get(f.name, f.within(nesterov)).to(self.compute_device).view(shape) for f in stack]
                updates = orthogonalise(torch.stack(inputs).to(self.matmul_dtype)).contiguous()
                for fragment, update in zip(stack, updates, strict=True):
                    fragment.within(flat).sub_(fragment.of(update).to(flat.device), alpha=rate)

    def _assemble(self, divided: list[Fragment], like_flat: Tensor) -> dict[str, Tensor]:
        """At stages 1 and 2 this sends only the matrices that straddle two shards: at most ranks - 1."""
        if not divided:
            return {}
        sizes = [fragment.shape.numel() for fragment in divided]
        buffer = torch.zeros(sum(sizes), device=self.compute_device)
        for fragment, part in zip(divided, buffer.split(sizes), strict=True):
            fragment.of(part).copy_(fragment.within(like_flat))
        dist.all_reduce(buffer)
        return {fragment.name: part for fragment, part in zip(divided, buffer.split(sizes), strict=True)}
