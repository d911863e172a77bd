"""Granite's layout of experts on disk. In memory they have upstream's names, which are also Qwen3Moe's."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from minimind_ds.model.layers import Weights
from minimind_ds.model.shape import GRANITE_MOE, ModelShape

# One tensor on disk: its name; for each expert, our matrices that lie one below the other; whether experts are stacked.
Entry = tuple[str, list[list[str]], bool]


def _entries(shape: ModelShape) -> Iterator[Entry]:
    if shape.architecture != GRANITE_MOE or shape.experts is None:
        return
    for layer in (f"model.layers.{number}" for number in range(shape.layers)):
        yield f"{layer}.block_sparse_moe.router.layer.weight", [[f"{layer}.mlp.gate.weight"]], False
        for side, projections in (("input", ("gate", "up")), ("output", ("down",))):
            shared = [f"{layer}.mlp.shared_experts.0.{name}_proj.weight" for name in projections]
            routed = [
                [f"{layer}.mlp.experts.{expert}.{name}_proj.weight" for name in projections]
                for expert in range(shape.experts.count)
            ]
            yield f"{layer}.shared_mlp.{side}_linear.weight", [shared], False
            yield f"{layer}.block_sparse_moe.{side}_linear.weight", routed, True


def to_disk(weights: Weights, shape: ModelShape) -> Weights:
    """As transformers' class for `shape` reads them."""
    weights = dict(weights)
    for name, experts, is_stacked in _entries(shape):
        joined = [torch.cat([weights.pop(part) for part in parts]) for parts in experts]
        weights[name] = torch.stack(joined) if is_stacked else joined[0]
    return weights


def from_disk(weights: Weights, shape: ModelShape) -> Weights:
    """The reverse. What does not fit is left as it is, for the caller to name."""
    weights = dict(weights)
    for name, experts, is_stacked in _entries(shape):
        if name in weights and (not is_stacked or len(weights[name]) == len(experts)):
            tensor = weights.pop(name)
            for parts, joined in zip(experts, tensor if is_stacked else [tensor], strict=True):
                weights |= {part: matrix.clone() for part, matrix in zip(parts, joined.chunk(len(parts)), strict=False)}
    return weights
