"""Open a run's model and data, resolve it, and check that all ranks and its checkpoint agree with the result."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial

import torch

from minimind_ds.data.read.hub_data import revisions_of
from minimind_ds.data.read.listing import Selection
from minimind_ds.data.sample.sampler import RowOrder
from minimind_ds.data.store.cache import Cache
from minimind_ds.errors import InputError
from minimind_ds.files import json_digest
from minimind_ds.generation.cache import require_cache_serves
from minimind_ds.model.folder import STAGES
from minimind_ds.model.layers import Weights
from minimind_ds.model.transformer import initial_adapters
from minimind_ds.objectives.balance import routing_weights
from minimind_ds.objectives.frozen import FrozenModel, SeparateModel, WithoutAdapters
from minimind_ds.objectives.objective import Objective, RunContext
from minimind_ds.recipe.stages import Base
from minimind_ds.runs.checkpoint import Checkpoint
from minimind_ds.runs.data import Data
from minimind_ds.runs.divergence import DivergenceGuard
from minimind_ds.runs.few_records import with_replay_if_needed
from minimind_ds.runs.inputs import StartingModel, allow_code, find_starting_model
from minimind_ds.runs.loading import load_data
from minimind_ds.runs.memory_estimate import require_host_memory
from minimind_ds.runs.merge import Merged
from minimind_ds.runs.method import Method
from minimind_ds.runs.migrate import may_have_read_otherwise
from minimind_ds.runs.prompt_data import trains_on_prompts
from minimind_ds.runs.resolve import Hardware, Job, resolve, rules_for
from minimind_ds.runs.rules.labels import with_prompt_noise
from minimind_ds.runs.run_config import RunConfig
from minimind_ds.runs.state import RunState
from minimind_ds.runs.statistics import RunStatistics
from minimind_ds.runtime import device as devices
from minimind_ds.runtime.cluster import Cluster

# Settings that steer the loop, and so must agree between ranks for their collectives to match.
LOOP_SETTINGS = {
    "batching",
    "compression",
    "save_every",
    "keep_every",
    "matmul",
    "eval_every",
    "target_perplexity",
    "stop_at_target",
    "divergence_guard",
}


@dataclass(frozen=True)
class RunSpec:
    """A resolved run, with its model and data opened. `train/assembly.py` hands each part of the loop its share."""

    job: Job
    start: StartingModel
    data: Data
    sampler: RowOrder
    memory_limit: int = 0  # bytes, on the rank that has the least

    @property
    def config(self) -> RunConfig:
        return self.job.config

    @property
    def first_state(self) -> RunState:
        """The state before step 1."""
        own_context = self.config.recipe.fragment_length or self.config.max_seq_len
        context = self.start.base.context_length if self.start.base else own_context
        guard = DivergenceGuard(watch=self.job.method.objective.watch)
        return RunState(config=self.config, context=context, guard=guard)

    @property
    def shares_prompts(self) -> bool:
        """Whether replies follow one copy of their prompt.

        Not with experts, whose balance loss counts each copy. Nor with a user's code, which may look at neighbours.
        """
        shape = self.start.shape
        return self.job.method.objective.repacks_steps and not shape.experts and not shape.code

    def going_on_from(self, saved: RunState) -> RunState:
        """A checkpoint's state, under this config."""
        return saved.resumed_with(self.first_state, self.sampler)

    def first_weights(self) -> Weights:
        """The weights before step 1."""
        config, lora = self.config, self.job.method.lora
        weights = self.start.weights(config.seed, config.recipe)
        return weights | initial_adapters(config.shape, lora, config.seed) if lora else weights

    def begin_objective(
        self,
        cluster: Cluster,
        should_stop: Callable[[], str | None] = lambda: None,
        warn: Callable[[str], None] = lambda message: None,
    ) -> Objective:
        """A copy of the objective with the models that it consults, to be closed after the run. Every rank calls it."""
        job, start = self.job, self.start
        objective = copy.copy(job.method.objective)
        objective.routing_weights = routing_weights(start.shape.experts, from_model=bool(start.base_digest))
        frozen: FrozenModel | None = None
        if start.teacher:
            frozen = SeparateModel.on_every_rank(start.teacher.shape, start.teacher.weights, cluster)
        elif objective.has_reference and job.method.lora and not job.method.lora.trains_embeddings:
            frozen = WithoutAdapters()
        elif objective.has_reference:
            frozen = SeparateModel.on_every_rank(start.shape, self.first_weights, cluster)
        run = RunContext(
            tokenizer=start.tokenizer,
            frozen=frozen,
            seed=self.config.seed,
            precision=self.config.precision,
            total_steps=job.schedule.total_steps,
            cache_bytes=job.memory_estimate.rollout_bytes(self.memory_limit),
            shares_prompts=self.shares_prompts,
            cluster=cluster,
            should_stop=should_stop,
            warn=warn,
        )
        cluster.run_on_all(lambda: objective.begin(run))
        return objective


def read_and_resolve(
    merged: Merged,
    hardware: Hardware,
    cache: Cache,
    start: StartingModel,
    method: Method,
    saved: RunState | None = None,
) -> RunSpec:
    """This involves no other rank, so `plan` calls this too."""
    settings, from_model = merged.settings, start.base_digest is not None
    code_digest = method.objective.code_digest()
    data = load_data(settings, cache, start, saved.config if saved else None, method.objective.reply_budget)
    sampler = data.sampler(settings.seed or 0)
    if rows := data.labelled_rows:
        merged, sampler = with_prompt_noise(merged, sampler, rows, from_model)
    if rows or settings.log_samples or method.objective.reply_budget:
        require_cache_serves(start.shape)
    method = method.for_data(data.kinds, settings, from_model)
    if saved is None and settings.replay_weight is None:
        method = with_replay_if_needed(method, data, start)
    base_notes = start.base.trained if start.base else {}
    stats = RunStatistics(
        shape=start.shape,
        method=method,
        epoch=data.epoch(sampler),
        kind=data.main_kind,
        is_all_text=set(data.kinds) == {"text"},
        distinct_share=saved.config.distinct_share if saved else data.distinct_share,  # a resume counts no copies
        base=Base.from_notes(base_notes) if from_model else None,
        teacher=start.teacher.shape if start.teacher else None,
        initializer_range=start.initializer_range,
        tokenizer=start.tokenizer.fingerprint,
        initial_weights=start.base_digest,
        teacher_digest=start.teacher_digest,
        data=data.fingerprint,
        data_weights=[source.share for source in data.mixed_sources],
        held_out=data.held_out_ids,
        valid_fingerprint=data.valid_fingerprint,
        code_digest=code_digest,
        revisions=dict(cache.selection.revisions),
        earlier_stages=saved.config.earlier_stages if saved else base_notes.get(STAGES, []),
    )
    rules = rules_for(merged, stats, has_labels=rows is not None)
    job = resolve(rules, hardware, saved)
    recipe = job.config.recipe
    sampler = sampler.with_transforms(rules.transforms(recipe, start.tokenizer), recipe.early_tokens)
    return RunSpec(job, start, data, sampler, hardware.memory_limit or 0)


def specify_run(
    merged: Merged, resumed: Checkpoint | None, cluster: Cluster, cache: Cache, own_objective: Objective | None = None
) -> RunSpec:
    """Every rank calls this, and gets the same result or the same error."""
    host_memory = devices.total_memory(torch.device("cpu"), cluster.local_size)
    check_shape = partial(require_host_memory, available=host_memory)
    names, recorded = merged.settings.data + merged.settings.valid, resumed.state.config.revisions if resumed else {}
    cache = replace(cache, selection=Selection(revisions=cluster.run_on_leader(lambda: revisions_of(names, recorded))))
    on_prompts = cluster.run_on_leader(lambda: trains_on_prompts(merged.settings, cache))
    method = Method.choose(merged.settings, own_objective, on_prompts)
    cluster.run_on_all(method.objective.code_digest)  # a file that is missing is found before any slow work
    cluster.require_same({"--model-code": str(cluster.run_on_all(lambda: allow_code(merged.settings)))})
    start = cluster.run_on_leader(lambda: find_starting_model(merged, cache, resumed, method, check_shape))

    limit = merged.settings.memory_limit  # up to 1, it is a share of the device
    own_bytes = limit if limit > 1 else limit * devices.total_memory(cluster.device, cluster.local_size)
    formats = devices.native_formats(cluster.device)
    hardware = Hardware(cluster.size, formats, cluster.device.type, min(cluster.gather(int(own_bytes))))
    saved = resumed.state if resumed else None
    spec = cluster.run_on_all(lambda: read_and_resolve(merged, hardware, cache, start, method, saved))

    config = spec.config
    cluster.require_same(
        {
            **config.identity(),
            **asdict(config.recipe),
            **asdict(spec.job.size),
            **config.settings.model_dump(include=LOOP_SETTINGS),
            "validation data": config.valid_fingerprint,
            "reward files": config.code_digest,
            "precision": config.precision,
            "DeepSpeed config": json_digest(config.deepspeed)[:16],
        }
    )
    if resumed:
        _require_same_run(spec, resumed)
    return spec


def _require_same_run(spec: RunSpec, resumed: Checkpoint) -> None:
    saved, now, then = resumed.state, spec.config, resumed.state.config
    if may_have_read_otherwise(then.reader_version, spec.data.noticed):
        then = then.model_copy(update={"data": now.data})
    changes = now.forbidden_changes(then)
    has_same_plan = now.has_rows_of(saved.config) and now.recipe.early_tokens == then.recipe.early_tokens
    is_checkable = not changes and saved.plan_hash and has_same_plan
    if is_checkable and spec.sampler.digest(saved.position) != saved.plan_hash:
        changes = ["the plan of the coming rows no longer has the checkpoint's hash"]
    if changes:
        is_same_model = (now.shape, now.tokenizer) == (then.shape, then.tokenizer)
        going_on = ""
        if is_same_model and not now.settings.init_from:
            going_on = f" (and --init-from {resumed.run}, to go on from its weights)"
        raise InputError(
            f"cannot resume {resumed.path}: {'; '.join(changes)}. "
            f"Restore that, or start a new run with another --out{going_on}."
        )
