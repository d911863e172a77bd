"""Everything that reaches past DeepSpeed's public API. tests/train/test_zero_internals.py covers each use."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

LOSS_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


@dataclass(frozen=True)
class Fragment:
    """The part of one parameter that this rank's optimizer owns: `count` elements, perhaps none."""

    name: str
    shape: torch.Size
    flat: Tensor  # the fp32 shard that the optimizer steps
    flat_start: int
    start: int
    count: int

    def within(self, like_flat: Tensor) -> Tensor:
        return like_flat.detach()[self.flat_start : self.flat_start + self.count]

    def of(self, whole: Tensor) -> Tensor:
        return whole.view(-1)[self.start : self.start + self.count]


def prepare_deepspeed(device: torch.device) -> None:
    import deepspeed

    if device.type == "cpu":
        # Else start-up spends over a minute compiling an op that training never calls.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        # Whether fp16 may be emulated has been decided by now.
        deepspeed.get_accelerator().is_fp16_supported = lambda: True


def fragments(engine: Any) -> list[Fragment]:
    zero, parameters = engine.optimizer, engine.module.named_parameters()
    if engine.zero_optimization_stage() == 3:
        return [_stage3_fragment(zero, name, parameter, engine.global_rank) for name, parameter in parameters]
    group_of = {id(parameter): index for index, group in enumerate(zero.bit16_groups) for parameter in group}
    found = []
    for name, parameter in parameters:
        group = group_of[id(parameter)]
        flat = zero.single_partition_of_fp32_groups[group]
        # Weights are views of one buffer, cut evenly among the ranks. DeepSpeed's own map of this, behind its
        # safe_get_* functions, is wrong under round_robin_gradients.
        offset = parameter.storage_offset() - zero.bit16_groups_flat[group].storage_offset()
        offset -= engine.global_rank * flat.numel()
        count = max(0, min(flat.numel(), offset + parameter.numel()) - max(0, offset))
        found.append(Fragment(name, parameter.shape, flat, max(0, offset), max(0, -offset), count))
    return found


def _stage3_fragment(zero: Any, name: str, parameter: Any, rank: int) -> Fragment:
    group, flat_start, share = zero.grad_position[zero.get_param_id(parameter)]
    count = max(0, min(share, parameter.ds_numel - rank * share))  # the last shares end in padding
    return Fragment(name, parameter.ds_shape, zero.fp32_partitioned_groups_flat[group], flat_start, rank * share, count)


def publish_masters(engine: Any) -> None:
    """Copy the optimizer's fp32 shards to the weights that the model computes with, as a step does."""
    zero = engine.optimizer
    if engine.zero_optimization_stage() < 3:
        zero.update_lp_params()
        return
    zero._partition_all_parameters()
    for group in range(len(zero.fp16_groups)):
        zero._reassign_or_swap_out_partitioned_parameters(group)
    if zero.persistent_parameters:
        zero.persistent_parameters[0].all_gather(zero.persistent_parameters)


def loss_scaler(engine: Any) -> dict[str, float]:
    """Empty unless the scale is dynamic."""
    scaler = engine.optimizer.loss_scaler
    return {field: getattr(scaler, field) for field in LOSS_SCALER_FIELDS} if scaler.dynamic else {}


def restore_loss_scaler(engine: Any, saved: dict[str, float]) -> None:
    scaler = engine.optimizer.loss_scaler
    if scaler.dynamic:
        scaler.raise_error_at_min_scale = False  # the divergence guard deals with that
        for field, value in saved.items():
            setattr(scaler, field, value)


def loss_scale_can_fall(engine: Any) -> bool:
    scaler = engine.optimizer.loss_scaler
    return bool(scaler.dynamic and scaler.cur_scale > scaler.min_scale)
