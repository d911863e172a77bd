"""When and what a run saves and loads. Every rank calls these; only rank 0 touches the disk."""

from __future__ import annotations

import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from minimind_ds.config.units import parse_seconds
from minimind_ds.data.sample.sampler import RowOrder
from minimind_ds.data.store.token_store import StoreDamaged
from minimind_ds.errors import InputError, MinimindError, RunError
from minimind_ds.files import atomic_folder, read_json
from minimind_ds.model.folder import BASE, OUR_KEY, STAGES, write_checksums
from minimind_ds.model.layers import Weights
from minimind_ds.runs.checkpoint import Checkpoint
from minimind_ds.runs.compression import Choice
from minimind_ds.runs.state import RunState
from minimind_ds.runtime import device as devices
from minimind_ds.runtime.cluster import Cluster
from minimind_ds.train.checkpoint.folders import RANDOM_STATE, Checkpoints
from minimind_ds.train.checkpoint.model_files import ModelFiles
from minimind_ds.train.engine.engine import Engine
from minimind_ds.train.logs.logger import RunLogger

SAVE_SECONDS = 600


def _keep_as(path: Path, copy: Path) -> None:
    if path.is_dir() and not copy.exists():
        with atomic_folder(copy) as folder:
            shutil.copytree(path, folder, symlinks=True, dirs_exist_ok=True)


def _replace_model(path: Path, write: Callable[[Path], None]) -> None:
    with atomic_folder(path) as folder:
        if path.is_dir():  # a run that is trained on keeps what the user has put beside its model
            shutil.copytree(path, folder, symlinks=True, dirs_exist_ok=True)
        write(folder)
        write_checksums(folder)


class Saver:
    """Moves the engine's tensors and the run's state to and from the run folder."""

    def __init__(
        self,
        checkpoints: Checkpoints,
        *,
        save_every: int | str | None,
        engine: Engine,
        cluster: Cluster,
        logger: RunLogger,
        sampler: RowOrder,
        first_weights: Callable[[], Weights],
        model_files: ModelFiles,
        keep_every: int | None,
        compression: Choice,
        int8_on: dict[str, bool],
    ) -> None:
        self._out = checkpoints.run
        self._save_every = save_every
        self._keep_every = keep_every
        self._int8_on = int8_on
        self._engine = engine
        self._cluster = cluster
        self._logger = logger
        self._sampler = sampler
        self._first_weights = first_weights
        self._model_files = model_files
        self._compression = compression
        self._checkpoints = checkpoints
        self._saved_step: int | None = None
        self._last_try = time.monotonic()

    def is_due(self, step: int) -> bool:
        """Whether this rank wants a save after `step`. By the clock, only rank 0 decides."""
        if self._keep_every and step % self._keep_every == 0:
            return True
        if isinstance(self._save_every, int):
            return step % self._save_every == 0
        seconds = parse_seconds(self._save_every or SAVE_SECONDS)
        return self._cluster.is_leader and time.monotonic() - self._last_try >= seconds

    def newest(self, suits: Callable[[RunState], bool]) -> Checkpoint | None:
        """The newest whole checkpoint whose state `suits`."""
        return self._cluster.run_on_leader(lambda: self._checkpoints.newest(suits))

    def has_step(self, step: int) -> bool:
        """Whether there is a checkpoint of `step`."""
        return self._cluster.run_on_leader(self._checkpoints.path(step).is_dir)

    def set_aside_after(self, step: int) -> list[Path]:
        """Keep the checkpoints of later steps where no resume takes them."""
        return self._cluster.run_on_leader(lambda: self._checkpoints.set_aside_after(step))

    def load_step(self, step: int) -> None:
        """Put that step's checkpoint into the engine. Step 0 is the run's first weights."""
        checkpoint = self.newest(lambda saved: saved.step == step) if step else None
        if step and checkpoint is None:
            raise RunError(f"{self._checkpoints.path(step)} is lost or damaged. Run the same command again.")
        self.load(checkpoint)

    def load(self, checkpoint: Checkpoint | None) -> None:
        """Put a checkpoint into the engine or, with none, the run's first weights."""
        tensors = self._cluster.run_on_all(lambda: self._read(checkpoint) if self._cluster.is_leader else {})
        if RANDOM_STATE in tensors:
            torch.set_rng_state(tensors[RANDOM_STATE])
        self._engine.load(tensors, checkpoint.state.loss_scaler if checkpoint else {})
        self._saved_step = checkpoint.state.step if checkpoint else None
        del tensors
        devices.release_memory(self._cluster.device)

    def save(self, state: RunState, must: bool) -> None:
        """Unless it `must` succeed, a failure only warns: there may be room again at the next try."""
        plan_hash = ""
        with suppress(StoreDamaged):  # then the resume has only the store's fingerprint to go by
            plan_hash = self._sampler.digest(state.position)
        saved = state.for_checkpoint(plan_hash, self._engine.loss_scaler(), self._compression, self._int8_on)
        if state.best_step == 0:
            with suppress(MinimindError):  # the checkpoint matters more than RUN/best
                self._write(self._model_files.keep_start)
        if state.step == self._saved_step:
            problem = self._write(lambda: self._checkpoints.replace_state(saved))
        else:
            problem = self._save_tensors(saved)
        self._last_try = time.monotonic()
        devices.release_memory(self._cluster.device)
        if problem is None:
            self._saved_step = state.step
            return
        earlier = f"The checkpoint of step {self._saved_step} is intact." if self._saved_step else "There is none yet."
        message = f"cannot save a checkpoint of step {state.step} in {self._checkpoints.folder}: {problem}. {earlier}"
        if must:
            raise RunError(f"{message} Make room, and run the same command again.")
        self._logger.warn(f"{message} Training goes on; make room before the next save.")

    def save_base(self) -> None:
        """Write `base/`, if the run needs it and does not have it."""
        self._must_write(self._out / BASE, self._model_files.keep_base)

    def save_final_model(self, state: RunState, step: int, notes: dict[str, Any]) -> None:
        """Write `model/` and, under LoRA, `adapter/`. The engine has the weights of `step`."""
        if step != state.step and (earlier := self.newest(lambda saved: saved.step == step)):
            state = earlier.state
        folders = self._model_files.final_folders(self._engine.weights(), state, notes)
        # A run that is trained on may end worse than it did before, and the old checkpoint is pruned by now.
        if (before := self._cluster.run_on_leader(self._step_of_final_model)) not in (None, state.step):
            for name in folders:
                copy = self._out / f"{name}-step-{before}"
                self._must_write(copy, partial(_keep_as, self._out / name, copy))
            self._logger.announce("note", f"the run's earlier model is kept in {self._out / f'model-step-{before}'}")
        for name, write in folders.items():
            self._must_write(self._out / name, partial(_replace_model, self._out / name, write))

    def _step_of_final_model(self) -> int | None:
        """None if there is none yet, and 0 if it does not tell."""
        with suppress(InputError, KeyError, IndexError):
            return int(read_json(self._out / "model/config.json")[OUR_KEY][STAGES][-1]["steps"])
        return 0 if (self._out / "model").is_dir() else None

    def _must_write(self, path: Path, write: Callable[[], None]) -> None:
        if problem := self._write(write):
            raise RunError(f"cannot write {path}: {problem}. Make room, and run the same command again.")

    def _read(self, checkpoint: Checkpoint | None) -> Weights:
        if checkpoint is None:
            return self._first_weights()
        tensors = checkpoint.tensors()
        if checkpoint.holds_adapters:
            tensors = self._first_weights() | tensors
        if missing := [name for name in self._engine.tensor_names() if name not in tensors]:
            raise RunError(f"{checkpoint.path} lacks {missing[0]}. Move it away, to resume from an earlier checkpoint.")
        return tensors

    def _save_tensors(self, state: RunState) -> str | None:
        weights = self._engine.trainable_weights()
        moments = self._engine.moments() | {RANDOM_STATE: torch.get_rng_state()}

        def write_model(folder: Path) -> None:
            self._model_files.write_trained(folder, weights, state)

        return self._write(lambda: self._checkpoints.save(state, write_model, moments))

    def _write(self, write: Callable[[], None]) -> str | None:
        """Do `write` on rank 0. Every rank learns why it failed, if it did."""

        def attempt() -> str | None:
            try:
                self._logger.flush()  # the metrics must reach as far as the checkpoint
                write()
            except OSError as error:
                return error.strerror or str(error)
            return None

        return self._cluster.run_on_leader(attempt)
