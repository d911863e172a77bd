"""A run with every choice made, the same on all ranks, and checked against its checkpoint."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from minimind_ds.config import batch, engine_config, precision, recipe
from minimind_ds.config.batch import BatchSize
from minimind_ds.config.deepspeed_file import DeepSpeedFile
from minimind_ds.config.precision import Precision
from minimind_ds.config.settings import JobSettings, TrainSettings
from minimind_ds.data.cache import Cache
from minimind_ds.data.sampler import Sampler
from minimind_ds.errors import InputError
from minimind_ds.files import json_digest
from minimind_ds.model.folder import Weights, save_model
from minimind_ds.model.transformer import initial_weights
from minimind_ds.train import device as devices
from minimind_ds.train import inputs
from minimind_ds.train.checkpoint import Checkpoint
from minimind_ds.train.cluster import Cluster
from minimind_ds.train.console import Console
from minimind_ds.train.inputs import Data, Origin
from minimind_ds.train.state import RunState

# Settings that steer the loop, and so must agree between ranks for their collectives to match.
LOOP_SETTINGS = ("batching", "stop_after", "save_every", "eval_every", "target_perplexity", "stop_at_target")


@dataclass(frozen=True)
class Job:
    settings: TrainSettings
    file: DeepSpeedFile
    origin: Origin
    data: Data
    sampler: Sampler
    size: BatchSize
    precision: Precision
    recipe: recipe.Recipe
    steps_per_epoch: int

    @property
    def max_seq_len(self) -> int:
        return self.data.train.max_seq_len

    @property
    def tokens_per_step(self) -> int:
        return self.size.rows_per_step * self.max_seq_len

    @property
    def stage(self) -> int:
        return engine_config.effective_stage(self.file, self.precision)

    @property
    def identity(self) -> dict[str, Any]:
        return inputs.identity(self.origin, self.data, self.sampler.seed) | {"optimizer": self.recipe.optimizer}

    def new_state(self) -> RunState:
        return RunState(
            identity=self.identity,
            recipe=self.recipe,
            rows_per_step=self.size.rows_per_step,
            valid_fingerprint=self.data.valid_fingerprint,
        )

    def first_weights(self) -> Weights:
        return self.origin.base.weights() if self.origin.base else initial_weights(self.origin.shape, self.sampler.seed)

    def write_model(self, folder: Path, weights: Weights) -> None:
        tokenizer = self.origin.tokenizer
        trained = {"max_seq_len": self.max_seq_len, "kind": self.data.train.store.kind}
        save_model(folder, self.origin.shape, weights, tokenizer.bos_id, tokenizer.stop_ids, trained)
        tokenizer.save(folder)

    def steps_left(self, state: RunState) -> int:
        """An estimate, unless the length is in steps."""
        if self.is_over(state):
            return 0
        whole = self.recipe.estimated_steps(self.data.train.targets, self.steps_per_epoch)
        return max(1, round(whole * (1 - self.progress(state))))

    def progress(self, state: RunState) -> float:
        return self.recipe.progress(state.step, state.tokens, self.data.train.targets)

    def is_over(self, state: RunState) -> bool:
        if self.settings.stop_at_target and state.target_step is not None:
            return True
        if self.recipe.length_unit == "epochs":
            return state.position.epoch >= self.recipe.length
        return self.progress(state) >= 1

    def rate(self, state: RunState) -> float:
        """For the step after `state`."""
        return self.recipe.peak_rate(self.tokens_per_step) * self.recipe.rate_factor(
            state.step + 1, self.progress(state)
        )


def batch_size(
    settings: JobSettings, file: DeepSpeedFile, ranks: int, length: int, saved_rows: int | None
) -> BatchSize:
    rows = max(1, round(settings.tokens_per_step / length)) if settings.tokens_per_step else saved_rows
    return batch.resolve(file, ranks, settings.micro_batch_size, settings.accumulation_steps, rows)


def resolve_job(
    settings: TrainSettings,
    file: DeepSpeedFile,
    resumed: Checkpoint | None,
    cluster: Cluster,
    cache: Cache,
    console: Console,
) -> Job:
    saved = resumed.state if resumed else None
    origin = cluster.from_leader(lambda: inputs.find_origin(settings, cache, resumed))

    def on_this_rank() -> tuple[Job, str | None]:
        data = inputs.load_data(settings, cache, origin, saved.identity["max_seq_len"] if saved else None)
        seed = settings.seed if settings.seed is not None else saved.identity["seed"] if saved else 0
        sampler = Sampler(data.train, seed)
        size = batch_size(settings, file, cluster.size, data.train.max_seq_len, saved.rows_per_step if saved else None)
        steps = sampler.steps_per_epoch(size.rows_per_step)
        chosen = recipe.resolve(
            settings, file, data.train.store.kind, data.train.targets, steps, saved.recipe if saved else None
        )
        native = devices.native_formats(cluster.device)
        arithmetic, notice = precision.choose(settings.precision, file, native, cluster.device.type == "cpu")
        return Job(settings, file, origin, data, sampler, size, arithmetic, chosen, steps), notice

    job, precision_notice = cluster.together(on_this_rank)
    cluster.require_same(
        {
            **job.identity,
            **asdict(job.recipe),
            **asdict(job.size),
            **{name: getattr(settings, name) for name in LOOP_SETTINGS},
            "held-out data": job.data.valid_fingerprint,
            "precision": job.precision,
            "DeepSpeed config": json_digest(file.values)[:16],
        }
    )
    if resumed:
        _require_same_run(job, resumed)
    if precision_notice:
        console.say(f"note: {precision_notice}")
    return job


def _require_same_run(job: Job, resumed: Checkpoint) -> None:
    saved, now = resumed.state, job.identity
    changed = [f"{key} was {old} and is now {now[key]}" for key, old in saved.identity.items() if now[key] != old]
    if saved.identity["data"] != now["data"]:
        changed = [change for change in changed if not change.startswith("documents held out")]
        changed.append(f"so {', '.join(job.settings.data)} is not what the run began with")
    if not changed and job.sampler.digest(saved.position) != saved.plan_hash:
        changed = ["the plan of the coming rows no longer has the checkpoint's hash"]
    if changed:
        raise InputError(
            f"cannot resume {resumed.path}: {'; '.join(changed)}. "
            f"Restore that, or start a new run with another --out (and --init-from {job.settings.out})."
        )


def continued_state(job: Job, saved: RunState) -> tuple[RunState, list[str]]:
    """The checkpoint's state under this job's settings, and the changes that this makes."""
    state = saved.model_copy(deep=True)
    changes = job.recipe.changes_from(saved.recipe)
    if job.size.rows_per_step != saved.rows_per_step:
        changes.append(f"rows a step {saved.rows_per_step} -> {job.size.rows_per_step}")
    if changes:
        state.guard.rollbacks = 0  # the advice may have been taken, so the run gets its tries again
    if job.data.valid_fingerprint != saved.valid_fingerprint:
        changes.append("other held-out data, so the best loss starts anew")
        state.best_step = state.best_valid_loss = None
    state.recipe, state.rows_per_step = job.recipe, job.size.rows_per_step
    state.valid_fingerprint = job.data.valid_fingerprint
    return state, changes
