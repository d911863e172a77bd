"""Everything that reaches past DeepSpeed's public API. tests/train/engine/test_zero_internals.py covers each use."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minimind_ds.model.layers import Role, SavedTensor

NORM_PART_ELEMENTS = 1 << 23
# How often each of DeepSpeed's collectives takes its tensor round the ring.
TRIPS = {"all_reduce": 2, "reduce": 1, "all_gather_into_tensor": 1, "reduce_scatter_tensor": 1}
LOSS_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


@dataclass(frozen=True)
class ShardSlice:
    """The part of one saved tensor that this rank's optimizer owns: `count` elements, perhaps none."""

    name: str
    shape: torch.Size
    role: Role
    shard: Tensor  # the flat fp32 tensor that the optimizer steps
    shard_start: int
    tensor_start: int
    count: int

    def in_shard(self, like_shard: Tensor) -> Tensor:
        """Returns these elements in the shard, or in its gradient or one of its moments."""
        return like_shard[self.shard_start : self.shard_start + self.count]

    def in_whole(self, whole: Tensor) -> Tensor:
        """Returns these elements in the whole tensor."""
        return whole.view(-1)[self.tensor_start : self.tensor_start + self.count]


class _OwnedRange(NamedTuple):
    """The elements `first` to `end` of a parameter lie in `shard`, where the parameter would begin at `origin`."""

    shard: Tensor
    origin: int
    first: int
    end: int


def prepare_deepspeed(device: torch.device) -> None:
    """Call this before `deepspeed.initialize`."""
    import deepspeed

    if device.type == "cpu":
        # Else start-up spends over a minute compiling an op that training never calls.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        # Whether fp16 may be emulated has been decided by now.
        deepspeed.get_accelerator().is_fp16_supported = lambda: True


def destroy(engine: Any) -> None:
    """Stage 3 swaps in its own `linear` for the whole process, which would break up later runs' compiled blocks."""
    from deepspeed.comm import comm

    engine.destroy()
    for name in TRIPS:
        vars(comm.cdb).pop(name, None)
    torch.nn.functional.linear = torch._C._nn.linear


def shard_slices(engine: Any, tensors: Iterable[SavedTensor]) -> list[ShardSlice]:
    """Returns where each trainable tensor lies in this rank's shards."""
    owned_range = _stage3_range if engine.zero_optimization_stage() == 3 else _stage2_range
    slices = []
    for saved in tensors:
        owned = owned_range(engine.optimizer, saved.parameter, engine.global_rank)
        first = max(owned.first, saved.offset)
        count = max(0, min(owned.end, saved.offset + saved.shape.numel()) - first)
        slices.append(
            ShardSlice(
                name=saved.name,
                shape=saved.shape,
                role=saved.role,
                shard=owned.shard,
                shard_start=owned.origin + first,
                tensor_start=first - saved.offset,
                count=count,
            )
        )
    return slices


def _stage2_range(zero: Any, parameter: Any, rank: int) -> _OwnedRange:
    # A group's weights are views of one buffer, cut evenly among the ranks. DeepSpeed's own map of this, behind
    # its safe_get_* functions, is wrong under round_robin_gradients.
    group = next(index for index, members in enumerate(zero.bit16_groups) if any(p is parameter for p in members))
    shard = zero.single_partition_of_fp32_groups[group]
    start = min(member.storage_offset() for member in zero.bit16_groups[group])
    origin = parameter.storage_offset() - start - rank * shard.numel()
    # A parameter that begins 10 elements before this rank's shard has origin -10, and is ours from its element 10 on.
    return _OwnedRange(shard, origin, first=-origin, end=shard.numel() - origin)


def _stage3_range(zero: Any, parameter: Any, rank: int) -> _OwnedRange:
    # Each parameter is cut evenly among the ranks.
    group, start, share = zero.grad_position[zero.get_param_id(parameter)]
    first = rank * share
    return _OwnedRange(zero.fp32_partitioned_groups_flat[group], start - first, first, first + share)


def skip_idle_work(engine: Any, reduces: bool) -> None:
    """Spare the host what ZeRO 1 and 2 do for each parameter to no effect. Only for runs that always coalesce."""
    zero = engine.optimizer
    # While coalescing these hooks return at once, after counting the parameters in Python.
    while zero._grad_acc_hooks:
        zero._grad_acc_hooks.pop().remove()
    # After each step, this points every weight at the place where it already is.
    zero._update_model_bit16_weights = lambda group: None
    # Even with nothing to reduce, it would copy each gradient into a bucket and out again.
    if not reduces and not zero.cpu_offload:
        zero.reduce_ready_partitions_and_remove_grads = lambda parameter, group: None
        zero.setup_buckets = lambda: None
        zero.reduce_ipg_grads = lambda: None


@dataclass(frozen=True)
class OwnedPart:
    """The part of a parameter that one rank owns. Only on that rank does it lie in a shard."""

    parameter: Tensor
    first: int
    count: int
    in_master: Tensor
    in_gradient: Tensor

    @property
    def in_weights(self) -> Tensor:
        """This is its place among the weights that the model computes with."""
        return self.parameter.data.view(-1)[self.first : self.first + self.count]

    def local_gradient(self) -> Tensor:
        """What this rank's backward passes have left for it, which is zero if they never used the parameter."""
        if self.parameter.grad is None:
            return self.parameter.new_zeros(self.count)
        return self.parameter.grad.flatten()[self.first : self.first + self.count]


class Shards:
    """Takes the reduction of the gradient and the gathering of the weights over from ZeRO 1 and 2, for `Exchange`.

    ZeRO still cuts the shards, clips, skips a step that is not finite, and steps the optimizer.
    """

    def __init__(self, engine: Any) -> None:
        self._zero = zero = engine.optimizer
        self._rank, self._ranks = engine.global_rank, engine.world_size
        masters = zero.single_partition_of_fp32_groups
        self._gradients = {master: torch.zeros_like(master) for master in masters}
        zero.overlapping_partition_gradients_reduce_epilogue = lambda: None
        zero._get_preflattened_grad_partition = lambda group: self._gradients[masters[group]]
        # A step ends by copying each master to its place in this list, and gathering the groups of the other.
        zero.parallel_partitioned_bit16_groups = [{self._rank: master} for master in masters]
        zero.bit16_groups_flat = []

    def pieces_of(self, parameter: Tensor) -> Iterator[tuple[int, OwnedPart]]:
        """Each with its owner."""
        for rank in range(self._ranks):
            owned = _stage2_range(self._zero, parameter, rank)
            first = max(0, owned.first)
            if (count := min(owned.end, parameter.numel()) - first) > 0:
                place = slice(owned.origin + first, owned.origin + first + count) if rank == self._rank else slice(0)
                in_shards = owned.shard.detach()[place], self._gradients[owned.shard][place]
                yield rank, OwnedPart(parameter, first, count, *in_shards)


def watch_collectives(waiting: Callable[[], AbstractContextManager[None]], sent: Callable[[float], None]) -> None:
    """Time DeepSpeed's own collectives, and count what a ring sends for them. `destroy` ends that."""
    from deepspeed.comm import comm

    backend, others = comm.cdb, 1 - 1 / comm.get_world_size()

    def watched(collective: Callable[..., Any], trips: int, *arguments: Any, **options: Any) -> Any:
        whole = max(one.nbytes for one in (*arguments, *options.values()) if isinstance(one, Tensor))
        sent(trips * others * whole)
        with waiting():
            return collective(backend, *arguments, **options)

    for name, trips in TRIPS.items():
        setattr(backend, name, partial(watched, getattr(type(backend), name), trips))


class GradientNorm:
    """Takes the gradient's norm over from ZeRO 1 and 2.

    DeepSpeed takes it, and looks for overflow, one parameter at a time, and waits for the device again and again.
    Here each rank reads its share together with the loss. A norm that is not finite still skips the step.
    """

    def __init__(self, engine: Any) -> None:
        self._zero = zero = engine.optimizer
        self._device = engine.device
        self._replaces_deepspeeds = engine.zero_optimization_stage() < 3
        self._norm = torch.zeros(())
        if self._replaces_deepspeeds:
            zero.scaled_global_norm = lambda: self._norm
            zero.check_grad_overflow = True  # else bf16 ignores the norm too
            zero.has_overflow = lambda partition_gradients: False
            # With offload, these two run for each parameter as its gradient arrives.
            zero.set_norm_for_param_grad_in_gpu = lambda parameter: None
            zero.update_offload_overflow_tracker = lambda gradient: None

    def local_square(self) -> Tensor:
        """The squared norm of this rank's share of the reduced gradient, with fp16's loss scale still in it."""
        zero = self._zero
        if not self._replaces_deepspeeds:
            return torch.zeros((), device=self._device)
        if zero.cpu_offload:
            zero._wait_for_offload_copies()
            gradients = [shard.grad for shard in zero.single_partition_of_fp32_groups]
        else:
            gradients = [self._flat_gradient(group) for group in range(len(zero.bit16_groups))]
        # Not `norm`, which on a CPU adds in a line and loses digits on large tensors. `sum` adds in a tree.
        parts = (part for gradient in gradients for part in gradient.split(NORM_PART_ELEMENTS))
        return torch.stack([part.float().square().sum() for part in parts]).sum()

    def _flat_gradient(self, group: int) -> Tensor:
        flat = self._zero._get_preflattened_grad_partition(group)
        if flat is None:
            flat = self._zero.flatten(self._zero.averaged_gradients[group])
            self._zero.averaged_gradients[group] = [flat]  # so that the step need not join the parts again
        return flat

    def provide(self, summed_squares: float) -> None:
        """Give the next step its norm, from all ranks' `local_square`."""
        self._norm = torch.tensor(summed_squares).sqrt()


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
    """Restores it from what `loss_scaler` gave."""
    scaler = engine.optimizer.loss_scaler
    if scaler.dynamic:
        scaler.raise_error_at_min_scale = False  # the divergence guard deals with that
        for field, value in saved.items():
            setattr(scaler, field, value)


def loss_scale_can_fall(engine: Any) -> bool:
    """Whether the scale is dynamic, and above its minimum."""
    scaler = engine.optimizer.loss_scaler
    return bool(scaler.dynamic and scaler.cur_scale > scaler.min_scale)
