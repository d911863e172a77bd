"""The losses that keep a model's experts equally busy (Fedus et al., 2021), and its routers decided.

They are taken for each segment by itself. Over a whole micro-batch, as is usual, they would change with the split and
count the padding.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from minimind_ds.config.batch import IGNORE
from minimind_ds.data.sample.collate import MicroBatch
from minimind_ds.model.shape import Experts
from minimind_ds.model.transformer import Routings

BALANCE_LOSS, ROUTER_ENTROPY, EXPERT_LOAD = "balance_loss", "router_entropy", "expert_load"
MIN_PROBABILITY = 1e-9  # keeps the logarithm finite

# The weights with which those losses are added to the objective's.
GENTLE_WEIGHTS = {BALANCE_LOSS: 0.01}
# The balance loss alone leaves near ties, so tokens keep changing experts, and each expert must learn them all.
# A low entropy makes the router commit. Alone, that would send every token to one expert, so the balance weighs more.
NEW_TOP_1_WEIGHTS = {BALANCE_LOSS: 0.15, ROUTER_ENTROPY: 0.1}


def routing_weights(experts: Experts | None, from_model: bool) -> dict[str, float]:
    """A trained model's routing is settled, and is best left so."""
    return NEW_TOP_1_WEIGHTS if experts and experts.active == 1 and not from_model else GENTLE_WEIGHTS


def balance_sums(routings: Routings, batch: MicroBatch, each_segment: float | None = None) -> dict[str, Tensor]:
    """Returns nothing for a dense model. The first two are means over the layers:

    - BALANCE_LOSS: experts x sum(share of the tokens x mean probability), which is 1 in balance.
    - ROUTER_ENTROPY: the mean entropy of a token's probabilities, which is 0 for a router that is certain.
    - EXPERT_LOAD/layer/expert: the shares.

    A segment counts as often as it does in the objective's denominator: by its targets, or else `each_segment` times.
    Padding and replayed conversations count for nothing.
    """
    if not routings:
        return {}
    routing = torch.stack(routings, dim=1)  # [tokens, layers, 2, experts]
    segments = (batch.positions.flatten() == 0).cumsum(0) - 1  # [tokens]; here padding is a segment too

    def by_segment(values: Tensor, owners: Tensor = segments) -> Tensor:
        return values.new_zeros(len(batch.offsets), *values.shape[1:]).index_add(0, owners, values)

    counted = (batch.targets != IGNORE) & (batch.replay_weights[batch.target_segments] == 0)
    weights = by_segment(counted.float(), segments[batch.target_indices])  # [segments]
    if each_segment is not None:
        weights = (weights > 0) * each_segment
    lengths = by_segment(routing.new_ones(len(routing))).clamp(min=1)  # [segments]
    probabilities, shares = (by_segment(routing) / lengths[:, None, None, None]).unbind(2)
    loads = shares.detach() * weights[:, None, None]  # [segments, layers, experts]
    by_token = routing[:, :, 0]  # [tokens, layers, experts]
    entropies = -(by_token * by_token.clamp(min=MIN_PROBABILITY).log()).sum(-1).mean(-1)  # [tokens]
    sums = {
        BALANCE_LOSS: (loads * probabilities).sum() * (routing.shape[-1] / len(routings)),
        ROUTER_ENTROPY: (by_segment(entropies) / lengths * weights).sum(),
    }
    for layer, by_expert in enumerate(loads.sum(0)):
        sums |= {f"{EXPERT_LOAD}/{layer}/{expert}": load for expert, load in enumerate(by_expert)}
    return sums


def without_loads(metrics: dict[str, float]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if not name.startswith(EXPERT_LOAD)}


def load_table(metrics: dict[str, float]) -> list[list[float]]:
    """The loads among `metrics`, as [layers][experts]."""
    layers: dict[str, list[float]] = {}
    for name, load in metrics.items():
        if name.startswith(EXPERT_LOAD):
            layers.setdefault(name.split("/")[1], []).append(round(load, 4) if math.isfinite(load) else 0.0)
    return list(layers.values())
