"""The loss that keeps a mixture's experts equally busy (Fedus et al., 2021), taken for each segment by itself.

Over a whole micro-batch, as is usual, it would change with the split and count the padding.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from minimind_ds.config.batch import IGNORE
from minimind_ds.data.sample.collate import MicroBatch
from minimind_ds.model.transformer import Routings

BALANCE_LOSS, EXPERT_LOAD = "balance_loss", "expert_load"
BALANCE_WEIGHT = 0.01


def balance_sums(routings: Routings, batch: MicroBatch, each_segment: float | None = None) -> dict[str, Tensor]:
    """The mean over layers of experts x sum(share of the tokens x mean probability), which is 1 in balance; and the
    shares, as EXPERT_LOAD/layer/expert. Nothing for a dense model.

    A segment counts as often as it does in the objective's denominator: by its targets, or else `each_segment` times.
    Padding has no targets, and so counts for nothing.
    """
    if not routings:
        return {}
    routing = torch.stack(routings, dim=1)  # [tokens, layers, 2, experts]
    segments = (batch.positions.flatten() == 0).cumsum(0) - 1  # [tokens]; here padding is a segment too
    totals = routing.new_zeros(len(batch.offsets), *routing.shape[1:]).index_add(0, segments, routing)
    # Probabilities and shares each add up to 1 for a token, so this divides by the segment's tokens.
    probabilities, shares = (totals / totals.detach().sum(-1, keepdim=True).clamp(min=0.5)).unbind(2)
    is_target = (batch.targets != IGNORE).float()
    weights = routing.new_zeros(len(totals)).index_add(0, segments[batch.target_indices], is_target)  # [segments]
    if each_segment is not None:
        weights = (weights > 0) * each_segment
    loads = shares.detach() * weights[:, None, None]  # [segments, layers, experts]
    sums = {BALANCE_LOSS: (loads * probabilities).sum() * (routing.shape[-1] / len(routings))}
    for layer, by_expert in enumerate(loads.sum(0)):
        sums |= {f"{EXPERT_LOAD}/{layer}/{expert}": load for expert, load in enumerate(by_expert)}
    return sums


def without_loads(figures: dict[str, float]) -> dict[str, float]:
    """All other figures."""
    return {name: value for name, value in figures.items() if not name.startswith(EXPERT_LOAD)}


def load_table(figures: dict[str, float]) -> list[list[float]]:
    """The loads among `figures`, as [layers][experts]."""
    layers: dict[str, list[float]] = {}
    for name, load in figures.items():
        if name.startswith(EXPERT_LOAD):
            layers.setdefault(name.split("/")[1], []).append(round(load, 4) if math.isfinite(load) else 0.0)
    return list(layers.values())
