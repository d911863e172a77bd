"""Order and pad the optimizer's parameters so that ZeRO's even cut gives each rank whole matrices from all layers.

Muon needs a matrix whole, so one that straddled two shards would have to be exchanged once more. And if a rank owned
whole layers, each layer's gradient would go one way only, and leave the link idle in the other.
"""

from __future__ import annotations

from collections import defaultdict
from functools import partial

import torch
from torch import nn

from minimind_ds.config.compression import BLOCK
from minimind_ds.model.layers import Role, saved_tensors
from minimind_ds.model.transformer import Transformer, layer_of

Groups = dict[Role, list[nn.Parameter]]


def parameter_groups(model: Transformer) -> Groups:
    """The trainable parameters by their role. The matrices come last, since their update takes longest."""
    groups: Groups = defaultdict(list)
    for saved in sorted(saved_tensors(model), key=lambda saved: saved.role == "matrices"):
        if saved.trainable and saved.offset == 0:  # a fused weight once
            groups[saved.role].append(saved.parameter)
    return dict(groups)


def dealt_out(model: Transformer, ranks: list[int]) -> tuple[Groups, list[nn.Parameter]]:
    """The groups for several ranks, and the padding among them. Ties go to the rank that comes first in `ranks`."""
    padding: list[nn.Parameter] = []

    def padded(parameters: list[nn.Parameter], size: int) -> list[nn.Parameter]:
        if missing := size - _size(parameters):
            padding.append(nn.Parameter(torch.zeros(missing, device=model.device)))
            return [*parameters, padding[-1]]
        return parameters

    def fullness(layer: int, shard: list[nn.Parameter]) -> tuple[int, int]:
        """The emptiest shard gets the next matrix, and among equals the one that has least of its layer."""
        return _size(shard), _size([matrix for matrix in shard if layers[matrix] == layer])

    groups = parameter_groups(model)
    layers = {saved.parameter: layer_of(saved.name) for saved in saved_tensors(model)}
    for role, parameters in groups.items():
        if role != "matrices":
            groups[role] = padded(parameters, _rounded_up(_size(parameters), BLOCK * len(ranks)))
            continue
        shards: dict[int, list[nn.Parameter]] = {rank: [] for rank in ranks}
        for matrix in sorted(parameters, key=lambda matrix: -matrix.numel()):
            min(shards.values(), key=partial(fullness, layers[matrix])).append(matrix)
        size = _rounded_up(max(map(_size, shards.values())), BLOCK)
        groups[role] = [parameter for rank in sorted(shards) for parameter in padded(shards[rank], size)]
    return groups, padding


def _size(parameters: list[nn.Parameter]) -> int:
    return sum(parameter.numel() for parameter in parameters)


def _rounded_up(count: int, multiple: int) -> int:
    return count + -count % multiple
