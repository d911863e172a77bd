"""Build a run's objective, with the models that it consults."""

from __future__ import annotations

from collections.abc import Callable

from minimind_ds.data.tokenize.chat import ChatFormat
from minimind_ds.inference.generator import Sampling
from minimind_ds.model.layers import Weights, saved_tensors
from minimind_ds.model.shape import ModelShape
from minimind_ds.model.transformer import Transformer
from minimind_ds.objectives.balance import routing_weights
from minimind_ds.objectives.distillation import Distillation
from minimind_ds.objectives.frozen import SeparateModel, WithoutAdapters
from minimind_ds.objectives.next_token import NextToken
from minimind_ds.objectives.objective import FrozenModel, Objective
from minimind_ds.objectives.preference import Preference
from minimind_ds.objectives.reinforcement import Reinforcement
from minimind_ds.objectives.rollouts import Rollouts
from minimind_ds.runtime.cluster import Cluster
from minimind_ds.train.run_spec import RunSpec


def choose_objective(
    spec: RunSpec,
    cluster: Cluster,
    should_stop: Callable[[], object] = lambda: None,
    warn: Callable[[str], None] = lambda message: None,
) -> Objective:
    """Every rank calls it."""
    objective = _build(spec, cluster, should_stop, warn)
    objective.routing_weights = routing_weights(spec.start.shape.experts, from_model=bool(spec.start.base_digest))
    return objective


def _build(
    spec: RunSpec, cluster: Cluster, should_stop: Callable[[], object], warn: Callable[[str], None]
) -> Objective:
    method, start = spec.job.method, spec.start
    if start.teacher:
        teacher = _on_every_rank(start.teacher.shape, start.teacher.weights, cluster)
        return Distillation(start.tokenizer, teacher, method.distill_weight, method.distill_temperature)
    reference: FrozenModel | None = None
    if method.has_reference:
        reference = WithoutAdapters() if method.lora else _on_every_rank(start.shape, spec.first_weights, cluster)
    if method.objective == "DPO":
        return Preference(reference, method.dpo_beta, per_token=method.dpo_loss == "mean")
    if method.objective == "GRPO":
        rollouts = Rollouts(
            tokenizer=start.tokenizer,
            stop_ids=ChatFormat(start.tokenizer).stop_ids,
            rewards=spec.rewards,
            group_size=method.group_size,
            # With the unlikely tokens cut off, the replies would not be the policy's own.
            sampling=Sampling(method.max_new_tokens, method.temperature, top_k=0, top_p=1.0),
            seed=spec.sampler.seed,
            precision=spec.job.precision,
            cache_bytes=spec.job.footprint.rollout_bytes(spec.memory_limit),
            total_steps=spec.job.schedule.total_steps,
            cluster=cluster,
            warn=warn,
            should_stop=should_stop,
        )
        return Reinforcement(rollouts, reference, method.kl_weight)
    return NextToken(start.tokenizer)


def _on_every_rank(shape: ModelShape, read: Callable[[], Weights], cluster: Cluster) -> SeparateModel:
    """Only rank 0's disk needs the weights."""
    weights = cluster.run_on_all(lambda: read() if cluster.is_leader else None)
    model = Transformer(shape, weights)
    for saved in saved_tensors(model):
        cluster.broadcast(saved.view(saved.layer.weight))
    return SeparateModel(model)
