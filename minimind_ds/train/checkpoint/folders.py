"""Checkpoints on rank 0's disk. Each is also a model folder. docs/contributing/formats.md describes the files."""

from __future__ import annotations

import itertools
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from minimind_ds import files
from minimind_ds.errors import InputError, RunError
from minimind_ds.model.folder import (
    BEST,
    CHECKPOINT_STATE,
    OPTIMIZER,
    START,
    folder_of_step,
    numbered_checkpoints,
    save_tensors,
)
from minimind_ds.model.layers import Weights
from minimind_ds.runs.checkpoint import FORMAT_VERSION, Checkpoint, Damaged, read_checkpoint, state_in
from minimind_ds.runs.state import RunState

RANDOM_STATE = "random_state"
KEPT = 3


def _write_state(folder: Path, state: RunState, digests: dict[str, str]) -> None:
    body = {"format_version": FORMAT_VERSION, "files": digests, "state": state.model_dump(mode="json")}
    files.write_json(folder / CHECKPOINT_STATE, {**body, "checksum": files.json_digest(body)})


def _damage_of(path: Path) -> str | None:
    try:
        read_checkpoint(path)
    except Damaged as problem:
        return str(problem)
    return None


def is_kept_for_good(manifest: dict[str, Any]) -> bool:
    """Whether the state.json with that content is of a step that --keep-every has named."""
    state = manifest.get("state", {})
    return bool(state.get("kept_step")) and state["kept_step"] == state.get("step")


def _is_healthy(manifest: dict[str, Any]) -> bool:
    try:
        return state_in(manifest).guard.healthy
    except Damaged:
        return False


def steps_to_keep(manifests: dict[int, dict[str, Any]], best_step: int | None, keep: int = KEPT) -> set[int]:
    """Returns the newest `keep` of those steps, the best, the last healthy ones, and those that are kept for good."""
    steps = sorted(manifests, reverse=True)
    # Two, since the update just before the newest may prove to be the one that did the damage.
    healthy = itertools.islice((step for step in steps if _is_healthy(manifests[step])), min(2, keep))
    return {
        *steps[:keep],
        *healthy,
        *(step for step in steps if step == best_step or is_kept_for_good(manifests[step])),
    }


def manifest_of(path: Path) -> dict[str, Any]:
    """Returns the content of a checkpoint's state.json, or nothing if that cannot be read."""
    with suppress(InputError):
        return files.read_json(path / CHECKPOINT_STATE)
    return {}


def _step(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def set_aside(path: Path, why: str) -> Path:
    """Keep a checkpoint under a name that no resume takes, and return that."""
    endings = itertools.chain([why], (f"{why}-{count}" for count in itertools.count(2)))
    names = (path.with_name(f"{path.name}.{ending}") for ending in endings)
    return path.rename(next(name for name in names if not name.exists()))


class Checkpoints:
    """A run's `checkpoints` folder."""

    def __init__(
        self, run: Path, warn: Callable[[str], None], fetch: Callable[[Path], None] = lambda path: None
    ) -> None:
        """In a run that came from a bucket, a checkpoint has only its state until `fetch` is called with it."""
        self.run, self.folder, self.warn = run, run / "checkpoints", warn
        self._fetch = fetch

    def path(self, step: int) -> Path:
        """Where the checkpoint of `step` is, or would be."""
        return self.folder / f"step-{step}"

    def newest(self, suits: Callable[[RunState], bool] = lambda state: True) -> Checkpoint | None:
        """The newest that is whole. Damaged ones before it are set aside, so that their steps can be saved again."""
        damaged = {}
        for path in numbered_checkpoints(self.run):
            try:
                if not suits(read_checkpoint(path, verify_files=False).state):
                    continue
                self._fetch(path)
                found = read_checkpoint(path)
            except Damaged as problem:
                damaged[path] = problem
                continue
            for bad, cause in damaged.items():
                self.warn(f"checkpoint {bad} is damaged ({cause}); using {path.name}")
                set_aside(bad, "damaged")
            return found
        return None

    def to_resume(self) -> Checkpoint | None:
        """The newest that is whole; None if there are none at all. A run never starts over on top of damaged ones."""
        found = self.newest()
        if found is None and (paths := numbered_checkpoints(self.run)):
            causes = "; ".join(f"{path.name}: {_damage_of(path)}" for path in paths)
            raise RunError(f"no checkpoint in {self.folder} is whole ({causes}). Restore one, or use a new --out.")
        return found

    def make_room(self) -> None:
        """On a full disk, going on is worth more than old checkpoints. The newest and the best stay."""
        if newest := self.newest():
            self.prune(newest.state.best_step, keep=1)

    def save(self, state: RunState, write_model: Callable[[Path], None], moments: Weights) -> None:
        """Write one, and prune the old ones."""
        try:
            self._write(state, write_model, moments)
        except OSError:
            self.make_room()
            self._write(state, write_model, moments)
        self._link_best(state.best_step)
        self.prune(state.best_step)

    def _link_best(self, step: int | None) -> None:
        """The link is for other programs. We go by the newest state, so a disk without links loses nothing."""
        link = self.run / BEST
        with suppress(OSError):
            if link.is_symlink():
                link.unlink()
            if step is not None:
                link.symlink_to(folder_of_step(self.run, step).relative_to(self.run))

    def _write(self, state: RunState, write_model: Callable[[Path], None], moments: Weights) -> None:
        with files.atomic_folder(self.path(state.step)) as folder:
            write_model(folder)
            save_tensors(moments, folder / OPTIMIZER)
            _write_state(folder, state, {file.name: files.file_digest(file) for file in sorted(folder.iterdir())})

    def adopt(self, other: Checkpoint) -> Checkpoint:
        """Copy another run's checkpoint into this run, with the state that `other` has in memory."""
        digests = manifest_of(other.path)["files"]
        with files.atomic_folder(path := self.path(other.state.step)) as folder:
            for name in digests:
                shutil.copyfile(other.path / name, folder / name)
            _write_state(folder, other.state, digests)
        return Checkpoint(path, other.state)

    def replace_state(self, state: RunState) -> None:
        """Replace the state of a saved step whose tensors have not changed."""
        folder = self.path(state.step)
        _write_state(folder, state, files.read_json(folder / CHECKPOINT_STATE)["files"])
        self._link_best(state.best_step)

    def prune(self, best_step: int | None, keep: int = KEPT) -> None:
        """Removes those that `steps_to_keep` does not name."""
        paths = numbered_checkpoints(self.run)
        kept = steps_to_keep({_step(path): manifest_of(path) for path in paths}, best_step, keep)
        self._remove([path for path in paths if _step(path) not in kept])
        if best_step:
            shutil.rmtree(self.run / START, ignore_errors=True)

    def set_aside_after(self, step: int) -> list[Path]:
        """Those of later steps, which a guard has given up. It may be wrong, so they are kept. The newest is first."""
        later = [path for path in numbered_checkpoints(self.run) if _step(path) > step]
        for path in later:
            self._fetch(path)
        return [set_aside(path, "ruined") for path in later]

    def _remove(self, paths: list[Path]) -> None:
        for path in paths:
            # Renamed first, so that a kill leaves no half of a checkpoint under a checkpoint's name.
            doomed = files.sibling(path, files.REPLACED)
            shutil.rmtree(doomed, ignore_errors=True)
            path.rename(doomed)
        for leftover in self.folder.glob(".step-*"):
            shutil.rmtree(leftover, ignore_errors=True)
