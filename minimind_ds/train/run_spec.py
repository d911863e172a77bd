"""A run's inputs and choices, agreed on by all ranks and checked against its checkpoint."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch

from minimind_ds.config.deepspeed_file import DeepSpeedFile
from minimind_ds.config.method import Method, reward_names
from minimind_ds.config.settings import TrainSettings
from minimind_ds.config.stages import stage_of
from minimind_ds.data.sample.sampler import RowOrder
from minimind_ds.data.store.cache import Cache
from minimind_ds.errors import InputError
from minimind_ds.files import json_digest
from minimind_ds.model.layers import Weights
from minimind_ds.model.transformer import initial_adapters
from minimind_ds.rewards.scoring import Rewards
from minimind_ds.runtime import device as devices
from minimind_ds.runtime.cluster import Cluster
from minimind_ds.train.checkpoint.folders import Checkpoint
from minimind_ds.train.checkpoint.identity import RunIdentity
from minimind_ds.train.checkpoint.state import RunState
from minimind_ds.train.data import Data, epoch_of, load_data, make_sampler
from minimind_ds.train.guards.divergence import DivergenceGuard
from minimind_ds.train.guards.memory import require_host_memory
from minimind_ds.train.inputs import StartingModel, find_starting_model
from minimind_ds.train.job import Hardware, Job, resolve_job

DPO_NORM_WARNING = 100.0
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
    rewards: Rewards
    job: Job
    reader_version: int
    memory_limit: int  # bytes, on the rank that has the least

    @property
    def first_state(self) -> RunState:
        """The state before step 1."""
        recipe = self.job.schedule.recipe
        identity = RunIdentity(
            tokenizer=self.start.tokenizer.fingerprint,
            data=self.data.fingerprint,
            held_out=sum(source.held_out_count for source in self.data.sources),
            shape=self.start.shape,
            initial_weights=self.start.base_digest,
            seed=self.sampler.seed,
            max_seq_len=self.job.max_seq_len,
            optimizer=recipe.optimizer,
            objective=self.job.method.objective,
            method=self._method_identity(),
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
            rewards_digest=self.rewards.digest,
            context=self.start.base.context_length if self.start.base else self.job.max_seq_len,
            guard=DivergenceGuard(watch=self.job.method.watch),
        )

    def first_weights(self) -> Weights:
        """The weights before step 1."""
        weights, lora = self.start.weights(self.sampler.seed, self.job.schedule.recipe), self.job.method.lora
        return weights | initial_adapters(self.start.shape, lora, self.sampler.seed) if lora else weights

    def _method_identity(self) -> dict[str, Any]:
        inputs = {"teacher": self.start.teacher_digest, "reward": reward_names(self.settings)}
        return self.job.method.options() | {name: value for name, value in inputs.items() if value}


def specify_run(
    settings: TrainSettings,
    file: DeepSpeedFile,
    resumed: Checkpoint | None,
    cluster: Cluster,
    cache: Cache,
    should_stop: Callable[[], str | None] = lambda: None,
) -> RunSpec:
    """Every rank calls this, and gets the same result or the same error."""
    saved = resumed.state if resumed else None
    if saved:  # a run reads its files as it did when it began
        cache = replace(cache, reader_version=saved.identity.reader_version)
    host_memory = devices.total_memory(torch.device("cpu"), cluster.local_size)
    check_shape = partial(require_host_memory, available=host_memory)
    start = cluster.run_on_leader(lambda: find_starting_model(settings, cache, resumed, check_shape))

    memory_limit = min(cluster.gather(_memory_limit(settings, cluster)))
    hardware = Hardware(cluster.size, devices.native_formats(cluster.device), cluster.device.type, memory_limit)

    def on_this_rank() -> RunSpec:
        rewards = Rewards(settings.reward, should_stop)
        data = load_data(settings, cache, start, saved)
        sampler = make_sampler(settings, data, saved.identity if saved else None)
        from_model = start.base_digest is not None
        method = Method.from_flags(settings, saved.identity.method if saved else {})
        method = method.for_data(data.main_kind, settings, from_model)
        if settings.target_perplexity and method.objective in ("DPO", "GRPO"):
            raise InputError(f"{method.objective} measures no perplexity; leave out --target-perplexity")
        job = resolve_job(
            settings,
            file,
            start.shape,
            hardware,
            stage_of(data.main_kind, from_model, settings, lora=method.lora is not None),
            epoch_of(sampler, data),
            saved,
            settings.stop_at_target,
            method,
            start.teacher.shape if start.teacher else None,
        )
        settled = _with_norm_warning(settings, method)
        return RunSpec(settled, file, start, data, sampler, rewards, job, cache.reader_version, memory_limit)

    spec = cluster.run_on_all(on_this_rank)
    cluster.require_same(
        {
            **spec.first_state.identity.as_saved(),
            **asdict(spec.job.schedule.recipe),
            **asdict(spec.job.size),
            **{name: getattr(settings, name) for name in LOOP_SETTINGS},
            "held-out data": spec.data.valid_fingerprint,
            "reward files": spec.rewards.digest,
            "precision": spec.job.precision,
            "DeepSpeed config": json_digest(file.values)[:16],
        }
    )
    if resumed:
        _require_same_run(spec, resumed)
    return spec


def _with_norm_warning(settings: TrainSettings, method: Method) -> TrainSettings:
    """DPO's loss is for a whole reply and not for a token, so a healthy run's gradient is larger."""
    if method.objective != "DPO" or "grad_norm_warning" in settings.model_fields_set:
        return settings
    return settings.model_copy(update={"grad_norm_warning": DPO_NORM_WARNING})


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
