"""When and what a run saves and loads. Every rank calls these; only rank 0 touches the disk."""

from __future__ import annotations

import shutil
import time
from collections.abc import Callable

import torch

from minimind_ds.errors import RunError
from minimind_ds.files import atomic_folder
from minimind_ds.model.folder import Weights
from minimind_ds.train import device as devices
from minimind_ds.train.checkpoint import RANDOM_STATE, Checkpoint, Checkpoints
from minimind_ds.train.console import Console
from minimind_ds.train.engine import Engine
from minimind_ds.train.job import Job, continued_state
from minimind_ds.train.state import RunState

SAVE_SECONDS = 600


class Saver:
    def __init__(self, job: Job, engine: Engine, console: Console, flush_logs: Callable[[], None]) -> None:
        self.job, self.engine, self.cluster, self.console = job, engine, engine.cluster, console
        self.checkpoints = Checkpoints(job.settings.out, console.warn)
        self._flush_logs = flush_logs
        self._saved_step: int | None = None
        self._last_try = time.monotonic()

    def is_due(self, step: int) -> bool:
        if every := self.job.settings.save_every:
            return step % every == 0
        return self.cluster.is_leader and time.monotonic() - self._last_try >= SAVE_SECONDS

    def load(self, checkpoint: Checkpoint | None) -> None:
        """Put a checkpoint into the engine or, with none, the run's first weights."""
        tensors = self.cluster.together(lambda: self._read(checkpoint) if self.cluster.is_leader else {})
        if RANDOM_STATE in tensors:
            torch.set_rng_state(tensors[RANDOM_STATE])
        self.engine.load(tensors, checkpoint.state.loss_scaler if checkpoint else {})
        self._saved_step = checkpoint.state.step if checkpoint else None
        del tensors
        devices.release_memory(self.cluster.device)

    def _read(self, checkpoint: Checkpoint | None) -> Weights:
        return checkpoint.tensors() if checkpoint else self.job.first_weights()

    def save(self, state: RunState, must: bool) -> None:
        """Unless it `must` succeed, a failure only warns: there may be room again at the next try."""
        state.plan_hash = self.job.sampler.digest(state.position)
        state.loss_scaler = self.engine.loss_scaler()
        if state.step == self._saved_step:
            problem = self._on_disk(lambda: self.checkpoints.restate(state))
        else:
            problem = self._save_tensors(state)
        self._last_try = time.monotonic()
        devices.release_memory(self.cluster.device)
        if problem is None:
            self._saved_step = state.step
            return
        earlier = f"The checkpoint of step {self._saved_step} is intact." if self._saved_step else "There is none yet."
        message = f"cannot save a checkpoint of step {state.step} in {self.checkpoints.folder}: {problem}. {earlier}"
        if must:
            raise RunError(f"{message} Make room, and run the same command again.")
        self.console.warn(f"{message} Training goes on; make room before the next save.")

    def _save_tensors(self, state: RunState) -> str | None:
        weights, moments = self.engine.weights(), self.engine.moments() | {RANDOM_STATE: torch.get_rng_state()}
        return self._on_disk(
            lambda: self.checkpoints.save(state, lambda folder: self.job.write_model(folder, weights), moments)
        )

    def save_final_model(self) -> None:
        weights, path = self.engine.weights(), self.job.settings.out / "model"

        def write() -> None:
            with atomic_folder(path) as folder:
                if path.is_dir():  # a run that is trained on keeps what the user has put beside its model
                    shutil.copytree(path, folder, symlinks=True, dirs_exist_ok=True)
                self.job.write_model(folder, weights)

        if problem := self._on_disk(write):
            raise RunError(f"cannot write {path}: {problem}. Make room, and run the same command again.")

    def roll_back(self, state: RunState) -> RunState:
        """Return to the last healthy checkpoint, or to the start, and record there what to pass over."""
        # The last good step's own update is suspect, so its checkpoint is the second choice.
        suspect = state.guard.last_good.step if state.guard.last_good else None
        target = self.cluster.from_leader(
            lambda: (
                self.checkpoints.newest(lambda saved: saved.guard.healthy and saved.step != suspect)
                or self.checkpoints.newest(lambda saved: saved.guard.healthy)
            )
        )
        earlier = continued_state(self.job, target.state)[0] if target else self.job.new_state()
        earlier.guard = state.guard.rolled_back_to(earlier.guard)
        earlier.position = self.job.sampler.beyond(earlier.position, earlier.guard.passed_over)
        if not self.cluster.from_leader(lambda: self.checkpoints.path(earlier.best_step or 0).is_dir()):
            earlier.best_step = earlier.best_valid_loss = None  # a later best, now abandoned, took its place
        self.load(target)
        self.save(earlier, must=False)
        self._on_disk(lambda: self.checkpoints.remove_after(earlier.step))
        return earlier

    def _on_disk(self, write: Callable[[], None]) -> str | None:
        def attempt() -> str | None:
            try:
                self._flush_logs()  # the metrics must reach as far as the checkpoint
                write()
            except OSError as error:
                return error.strerror or str(error)
            return None

        return self.cluster.from_leader(attempt)
