"""Peer: torch's DDP with one of its hooks for slow links.

It has our model, kernels, order of the data and optimizer, so that only the exchange of the gradient differs.
"""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import peer
import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from minimind_ds.cli.parsing import parse
from minimind_ds.config.settings import TrainSettings
from minimind_ds.data.store.cache import Cache
from minimind_ds.evaluation.validation import evaluate
from minimind_ds.model.layers import saved_tensors
from minimind_ds.model.transformer import ComputePath, Transformer
from minimind_ds.runs.merge import merge, of_call
from minimind_ds.runs.spec import RunSpec, specify_run
from minimind_ds.runtime import device as devices
from minimind_ds.runtime.cluster import Cluster, disconnect, join
from minimind_ds.runtime.signals import StopRequest
from minimind_ds.train.engine.engine import WithObjective
from minimind_ds.train.engine.optimizer import ShardOptimizer
from minimind_ds.train.engine.zero_internals import ShardSlice
from minimind_ds.train.guards.preflight import paths_to_try
from minimind_ds.train.loader import StepLoader


def add_hook(wrapped: DistributedDataParallel, args: Any) -> None:
    state, hook = None, default_hooks.bf16_compress_hook
    if args.hook == "powersgd":
        state = powerSGD_hook.PowerSGDState(None, args.powersgd_rank, start_powerSGD_iter=2, min_compression_rate=1.2)
        hook = default_hooks.bf16_compress_wrapper(powerSGD_hook.powerSGD_hook)
    # DDP refuses its bf16 hooks by their names on any backend but NCCL, though gloo has bf16 too.
    wrapped.register_comm_hook(state, lambda state, bucket: hook(state, bucket))


def whole_optimizer(model: Transformer, spec: RunSpec) -> tuple[ShardOptimizer, dict[Any, torch.Tensor]]:
    """Ours, with each parameter as a shard of its own; and those shards by their parameter."""
    flat = {parameter: parameter.detach().view(-1) for parameter in model.parameters()}
    groups: dict[Any, list[Any]] = {}
    slices = []
    for saved in saved_tensors(model):
        shard, role = flat[saved.parameter], saved.role
        if saved.offset == 0:
            groups.setdefault(role, []).append(shard)
        slices.append(ShardSlice(saved.name, saved.shape, role, shard, saved.offset, 0, saved.shape.numel()))
    optimizer = ShardOptimizer(model, groups, spec.config.recipe, devices.DTYPES[spec.config.precision])
    optimizer.attach(slices, divided=set())
    return optimizer, flat


def train(args: Any, cluster: Cluster) -> peer.Recorder:
    merged = merge(of_call(parse(TrainSettings, "train", args.train_flags)))
    spec = specify_run(merged, None, cluster, Cache(merged.settings))
    config, schedule, objective = spec.config, spec.job.schedule, spec.begin_objective(cluster)
    model = Transformer(config.shape, spec.first_weights())
    wanted = ComputePath(compiled=True, overlaps=True)
    length = spec.job.memory_estimate.max_seq_len
    model.use(paths_to_try(wanted, cluster.device, config.precision, config.shape.head_dim, length)[0])
    # On gloo, PowerSGD's callbacks take their collectives in different orders if there are several buckets.
    bucket_mb = 1 if args.hook == "bf16" else 1000
    wrapped = DistributedDataParallel(WithObjective(model, objective, []), bucket_cap_mb=bucket_mb)
    add_hook(wrapped, args)
    optimizer, flat = whole_optimizer(model, spec)
    loader, state, recorder = (
        StepLoader(spec.sampler, "packed", cluster.rank, cluster.device),
        spec.first_state,
        peer.Recorder(),
    )
    while state.step < args.steps and not schedule.is_over(state):
        share = loader.take(state.position, spec.job.size, [])
        for batch in share.batches:
            with nullcontext() if batch is share.batches[-1] else wrapped.no_sync():
                with devices.autocast(cluster.device, config.precision):
                    loss = objective.total_loss(wrapped(batch))
                (loss * cluster.size / share.step.targets).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.recipe.gradient_clipping)
        for parameter, shard in flat.items():
            shard.grad, parameter.grad = parameter.grad.view(-1), None
        optimizer.rate, optimizer.updates_done = schedule.rate(state), state.step
        optimizer.step()
        state = state.moved_past(share.step)
        recorder.step(share.step.targets, share.step.targets / share.fill)
    loader.close()
    if schedule.is_over(state):
        model.use(model.path.uncompiled())
        figures = evaluate(model, objective, spec.data.valid, cluster, spec.job.size.micro_batch_size, config.precision)
        recorder.steps[-1]["valid_loss"] = figures["loss"]
    return recorder


def main() -> None:
    parser = peer.arguments()
    parser.add_argument("--hook", choices=["bf16", "powersgd"], required=True)
    parser.add_argument("--powersgd-rank", type=int, default=16)
    args = parser.parse_args()
    with join(StopRequest()) as cluster:
        train(args, cluster).write(args.result)
    disconnect()


if __name__ == "__main__":
    main()
