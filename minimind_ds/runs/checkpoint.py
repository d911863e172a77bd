"""Read a checkpoint. `train/checkpoint` writes them, and docs/contributing/formats.md describes the files."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from minimind_ds import files
from minimind_ds.errors import InputError
from minimind_ds.model.adapters import ADAPTER_WEIGHTS, read_adapters
from minimind_ds.model.folder import (
    CHECKPOINT_STATE,
    OPTIMIZER,
    WEIGHTS,
)
from minimind_ds.model.hf_config import from_disk
from minimind_ds.model.layers import Weights
from minimind_ds.runs.migrate import migrate
from minimind_ds.runs.state import RunState

FORMAT_VERSION = 5


class Damaged(Exception):
    """A checkpoint fails its checksums."""


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that has been found whole."""

    path: Path
    state: RunState

    @property
    def run(self) -> Path:
        """The folder of its run."""
        return self.path.parents[1]

    @property
    def holds_adapters(self) -> bool:
        """Then the frozen weights are not in it."""
        return (self.path / ADAPTER_WEIGHTS).is_file()

    def tensors(self) -> Weights:
        """The weights that are trained, and the optimizer's state."""
        if self.holds_adapters:
            return read_adapters(self.path) | load_file(self.path / OPTIMIZER)
        return from_disk(load_file(self.path / WEIGHTS), self.state.config.shape) | load_file(self.path / OPTIMIZER)


def read_checkpoint(path: Path, verify_files: bool = True) -> Checkpoint:
    """Raises `Damaged` unless it is whole."""
    try:
        body = files.read_json(path / CHECKPOINT_STATE)
    except InputError as error:
        raise Damaged(str(error)) from None
    state = state_in(body, path / CHECKPOINT_STATE)
    for name, digest in body["files"].items() if verify_files else ():
        if not (path / name).is_file() or files.file_digest(path / name) != digest:
            raise Damaged(f"{name} is missing or fails its checksum")
    return Checkpoint(path, state)


def state_in(manifest: dict[str, Any], path: Path = Path(CHECKPOINT_STATE)) -> RunState:
    """Returns the state in the content of a state.json, or raises `Damaged`."""
    body = copy.deepcopy(manifest)  # a migration changes it in place
    if body.pop("checksum", None) != files.json_digest(body):
        raise Damaged(f"{CHECKPOINT_STATE} fails its checksum")
    files.require_format(body, FORMAT_VERSION, path)
    return RunState.model_validate(migrate(body["state"]))
