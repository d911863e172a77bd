"""A run's inputs and choices, agreed on by all ranks and checked against its checkpoint."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial

import torch

from minimind_ds.config.deepspeed_file import DeepSpeedFile
from minimind_ds.config.legacy import rules_of
from minimind_ds.config.settings import JobSettings, TrainSettings
from minimind_ds.config.stages import stage_of
from minimind_ds.data.sample.sampler import RowOrder
from minimind_ds.data.store.cache import Cache
from minimind_ds.errors import InputError
from minimind_ds.files import json_digest
from minimind_ds.job.checkpoint import Checkpoint
from minimind_ds.job.choices import Hardware, Job, resolve_job
from minimind_ds.job.data import Data, epoch_of, load_data, make_sampler
from minimind_ds.job.divergence import DivergenceGuard
from minimind_ds.job.footprint import require_host_memory
from minimind_ds.job.identity import RunIdentity
from minimind_ds.job.inputs import StartingModel, find_starting_model
from minimind_ds.job.method import Method
from minimind_ds.job.state import RunState
from minimind_ds.model.layers import Weights
from minimind_ds.model.transformer import initial_adapters
from minimind_ds.objectives.balance import routing_weights
from minimind_ds.objectives.frozen import FrozenModel, SeparateModel, WithoutAdapters
from minimind_ds.objectives.objective import Objective, RunContext
from minimind_ds.runtime import device as devices
from minimind_ds.runtime.cluster import Cluster

# Settings that steer the loop, and so must agree between ranks for their collectives to match.
LOOP_SETTINGS = (
    "batching",
    "stop_after",
    "save_every",
    "eval_every",
    "target_perplexity",
    "stop_at_target",
    "divergence_guard",
)


@dataclass(frozen=True)
class RunSpec:
    """All that is settled before a model is built. `assembly.py` hands each part of the loop its share."""

    settings: TrainSettings
    file: DeepSpeedFile
    start: StartingModel
    data: Data
    sampler: RowOrder
    job: Job
    reader_version: int
    code_digest: str  # of the user's files that the objective runs
    memory_limit: int  # bytes, on the rank that has the least

    @property
    def first_state(self) -> RunState:
        """The state before step 1."""
        recipe, objective = self.job.schedule.recipe, self.job.method.objective
        teacher = {"teacher": self.start.teacher_digest} if self.start.teacher else {}
        identity = RunIdentity(
            tokenizer=self.start.tokenizer.fingerprint,
            data=self.data.fingerprint,
            held_out=sum(source.held_out_count for source in self.data.sources),
            shape=self.start.shape,
            initial_weights=self.start.base_digest,
            seed=self.sampler.seed,
            max_seq_len=self.job.max_seq_len,
            optimizer=recipe.optimizer,
            objective=objective.name,
            method=self.job.method.identity() | teacher,
            reader_version=self.reader_version,
            data_order=self.sampler.order,
            data_weights=[source.share for source in self.data.mixed_sources],
        )
        return RunState(
            identity=identity,
            recipe=recipe,
            rows_per_step=self.job.size.rows_per_step,
            valid_fingerprint=self.data.valid_fingerprint,
            held_out=self.data.chosen_held_out,
            rewards_digest=self.code_digest,
            context=self.start.base.context_length if self.start.base else self.job.max_seq_len,
            guard=DivergenceGuard(watch=objective.watch),
        )

    def first_weights(self) -> Weights:
        """The weights before step 1."""
        weights, lora = self.start.weights(self.sampler.seed, self.job.schedule.recipe), self.job.method.lora
        return weights | initial_adapters(self.start.shape, lora, self.sampler.seed) if lora else weights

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
        elif objective.has_reference and job.method.lora:
            frozen = WithoutAdapters()
        elif objective.has_reference:
            frozen = SeparateModel.on_every_rank(start.shape, self.first_weights, cluster)
        run = RunContext(
            tokenizer=start.tokenizer,
            frozen=frozen,
            seed=self.sampler.seed,
            rules=rules_of(job.schedule.recipe.version),
            precision=job.precision,
            total_steps=job.schedule.total_steps,
            cache_bytes=job.footprint.rollout_bytes(self.memory_limit),
            cluster=cluster,
            should_stop=should_stop,
            warn=warn,
        )
        cluster.run_on_all(lambda: objective.begin(run))
        return objective


def decide_job(
    settings: JobSettings,
    file: DeepSpeedFile,
    hardware: Hardware,
    cache: Cache,
    start: StartingModel,
    method: Method,
    saved: RunState | None = None,
) -> tuple[Data, RowOrder, Job]:
    """Read the data, and make all choices. `plan` calls this too."""
    data = load_data(settings, cache, start, saved, method.objective.reply_budget)
    sampler = make_sampler(settings, data, saved.identity if saved else None)
    from_model = start.base_digest is not None
    method = method.for_data(data.kinds, settings, from_model)
    base = start.base.as_base if start.base else None
    stage = stage_of(data.main_kind, from_model, settings, lora=method.lora is not None, base=base)
    teacher = start.teacher.shape if start.teacher else None
    job = resolve_job(settings, file, hardware, start.shape, method, stage, epoch_of(sampler, data), teacher, saved)
    return data, sampler, job


def specify_run(
    settings: TrainSettings,
    file: DeepSpeedFile,
    resumed: Checkpoint | None,
    cluster: Cluster,
    cache: Cache,
    own_objective: Objective | None = None,
) -> RunSpec:
    """Every rank calls this, and gets the same result or the same error."""
    saved = resumed.state if resumed else None
    if saved:  # a run reads its files as it did when it began
        cache = replace(cache, reader_version=saved.identity.reader_version)
    host_memory = devices.total_memory(torch.device("cpu"), cluster.local_size)
    check_shape = partial(require_host_memory, available=host_memory)
    method = Method.choose(settings, saved.identity if saved else None, own_objective)
    code_digest = cluster.run_on_all(method.objective.code_digest)
    start = cluster.run_on_leader(lambda: find_starting_model(settings, cache, resumed, method, check_shape))

    memory_limit = min(cluster.gather(_memory_limit(settings, cluster)))
    hardware = Hardware(cluster.size, devices.native_formats(cluster.device), cluster.device.type, memory_limit)

    def on_this_rank() -> RunSpec:
        data, sampler, job = decide_job(settings, file, hardware, cache, start, method, saved)
        settled = _suited_to(job.method.objective, settings)
        return RunSpec(settled, file, start, data, sampler, job, cache.reader_version, code_digest, memory_limit)

    spec = cluster.run_on_all(on_this_rank)
    cluster.require_same(
        {
            **spec.first_state.identity.as_saved(),
            **asdict(spec.job.schedule.recipe),
            **asdict(spec.job.size),
            **{name: getattr(settings, name) for name in LOOP_SETTINGS},
            "held-out data": spec.data.valid_fingerprint,
            "reward files": code_digest,
            "precision": spec.job.precision,
            "DeepSpeed config": json_digest(file.values)[:16],
        }
    )
    if resumed:
        _require_same_run(spec, resumed)
    return spec


def _suited_to(objective: Objective, settings: TrainSettings) -> TrainSettings:
    if settings.target_perplexity and not objective.has_perplexity:
        raise InputError(f"{objective.name} measures no perplexity; leave out --target-perplexity")
    if "grad_norm_warning" in settings.model_fields_set or objective.grad_norm_warning == settings.grad_norm_warning:
        return settings
    return settings.model_copy(update={"grad_norm_warning": objective.grad_norm_warning})


def _memory_limit(settings: TrainSettings, cluster: Cluster) -> int:
    """--memory-limit in bytes."""
    if settings.memory_limit > 1:
        return int(settings.memory_limit)
    return int(settings.memory_limit * devices.total_memory(cluster.device, cluster.local_size))


def _require_same_run(spec: RunSpec, resumed: Checkpoint) -> None:
    saved, now = resumed.state, spec.first_state.identity
    changes = now.changes_from(saved.identity)
    if any(change.startswith("data was") for change in changes):
        changes.append(f"so {', '.join(spec.settings.data)} is not what the run began with")
    if not changes and saved.plan_hash and spec.sampler.digest(saved.position) != saved.plan_hash:
        changes = ["the plan of the coming rows no longer has the checkpoint's hash"]
    if changes:
        is_same_model = (now.shape, now.tokenizer) == (saved.identity.shape, saved.identity.tokenizer)
        going_on = ""
        if is_same_model and not spec.settings.init_from:
            going_on = f" (and --init-from {spec.settings.out}, to go on from its weights)"
        raise InputError(
            f"cannot resume {resumed.path}: {'; '.join(changes)}. "
            f"Restore that, or start a new run with another --out{going_on}."
        )
