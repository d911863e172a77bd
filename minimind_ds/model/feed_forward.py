"""A block's feed-forward layer: one for all tokens, or a mixture of experts (Shazeer et al., 2017)."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minimind_ds.model.grouped_matmul import Grouping, group, grouped_linear, way_for
from minimind_ds.model.layers import FusedLinear, Layer, Linear
from minimind_ds.model.shape import Experts

# How much of the gradient for a lone expert's weight reaches its probability. All of it would unsettle the routing.
STRAIGHT_THROUGH_SHARE = 0.25


def _swiglu(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, dim=-1)
    return F.silu(gate) * up


class FeedForward(nn.Module):
    """SwiGLU (Shazeer, 2020)."""

    def __init__(self, hidden_size: int, width: int) -> None:
        super().__init__()
        self.gate_up_proj = FusedLinear(hidden_size, gate_proj=width, up_proj=width)
        self.down_proj = Linear(width, hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        """[rows, length, hidden size] to the same."""
        return self.down_proj(_swiglu(self.gate_up_proj(x)))


class Router(Layer):
    """A token's probability for each expert, in fp32: rounding would send tokens to other experts."""

    role = "routers"

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return F.linear(x.float(), self.weight.float()).softmax(-1)


class ExpertLinear(Layer):
    """All experts' projections in one weight, so that every rank has a gradient for each, used or not."""

    role = "matrices"

    def __init__(self, experts: int, inputs: int, **outputs: int) -> None:
        super().__init__(experts, sum(outputs.values()), inputs)
        self.outputs = outputs

    def saved_shapes(self, path: str) -> dict[str, torch.Size]:
        parent, (experts, _, inputs) = path.rpartition(".")[0], self.weight_shape
        return {
            f"{parent}.{expert}.{name}.weight": torch.Size([rows, inputs])
            for expert in range(experts)
            for name, rows in self.outputs.items()
        }

    def forward(self, x: Tensor, grouping: Grouping) -> Tensor:
        return grouped_linear(x, self.weight, grouping)


class RoutedExperts(nn.Module):
    """Each token through the SwiGLU of its own expert."""

    def __init__(self, hidden_size: int, width: int, count: int) -> None:
        super().__init__()
        self.count = count
        self.gate_up_proj = ExpertLinear(count, hidden_size, gate_proj=width, up_proj=width)
        self.down_proj = ExpertLinear(count, width, down_proj=hidden_size)

    def forward(self, x: Tensor, chosen: Tensor) -> Tensor:
        """`x` [tokens, hidden size] and `chosen` [tokens] to the shape of `x`."""
        grouping = group(chosen, self.count, way_for(x))
        by_expert = x.new_zeros(grouping.rows, x.shape[1]).index_copy(0, grouping.slots, x)
        outputs = self.down_proj(_swiglu(self.gate_up_proj(by_expert, grouping)), grouping)
        return outputs.index_select(0, grouping.slots)


class MixtureOfExperts(nn.Module):
    """Its parts have upstream's names."""

    def __init__(self, hidden_size: int, width: int, experts: Experts) -> None:
        super().__init__()
        self.active = experts.active
        self.gate = Router(experts.count, hidden_size)
        self.experts = RoutedExperts(hidden_size, width, experts.count)
        self.shared_experts = nn.ModuleList(
            [FeedForward(hidden_size, experts.shared_size)] if experts.shared_size else []
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and the routing [tokens, 2, experts]: the probabilities, and each expert's share of the token."""
        tokens = x.flatten(0, 1)
        probabilities = self.gate(tokens)  # [tokens, experts]
        top, chosen = probabilities.topk(self.active)  # [tokens, active]
        outputs = self.experts(tokens.repeat_interleave(self.active, dim=0), chosen.flatten())
        mixed = (outputs.unflatten(0, (-1, self.active)) * self._weights(top)[:, :, None].to(x.dtype)).sum(1)
        mixed = mixed.to(x.dtype).view_as(x)
        for expert in self.shared_experts:
            mixed = mixed + expert(x)
        shares = torch.zeros_like(probabilities).scatter(1, chosen, 1 / self.active)
        return mixed, torch.stack([probabilities, shares], dim=1)

    def _weights(self, top: Tensor) -> Tensor:
        if self.active > 1:
            return top / top.sum(-1, keepdim=True)
        # A lone weight is always 1, which would leave the router no gradient. This is 1 too, but passes one on.
        return 1 + STRAIGHT_THROUGH_SHARE * (top - top.detach())
