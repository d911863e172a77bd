"""Begin a run as a copy of another's checkpoint. From then on it is an ordinary run that has been resumed."""

from __future__ import annotations

import json
from pathlib import Path

from minimind_ds import files, hub
from minimind_ds.buckets import copies
from minimind_ds.buckets.address import Address
from minimind_ds.errors import InputError, name_some
from minimind_ds.model.folder import CHECKPOINT_STATE, numbered_checkpoints, resolve_best
from minimind_ds.run_files import METRICS, each_record
from minimind_ds.runs.checkpoint import Checkpoint, Damaged, read_checkpoint


def open_branch_point(name: str) -> Checkpoint:
    """`name` is a checkpoint, RUN/best, or a run, which stands for its newest checkpoint."""
    path = Path(resolve_best(hub.locate(name, []) if Address.of(name) else name)).expanduser()
    path = next(iter(numbered_checkpoints(path)), path)
    if not (path / CHECKPOINT_STATE).is_file():
        steps = [one.name for one in numbered_checkpoints(path.absolute().parent.parent)]
        remedy = f"That run has {name_some(steps)}" if steps else "To start from a model's weights, use --init-from"
        raise InputError(f"--branch-from {name} is no checkpoint. {remedy}. --keep-every makes a run keep more.")
    if address := copies.address_of(path):
        copies.fetch_folder(address.parent.parent, [METRICS])
        copies.fetch_folder(address, ["*"])
    try:
        trunk = read_checkpoint(path.absolute())
    except Damaged as problem:
        raise InputError(f"--branch-from {name} is damaged: {problem}") from None
    return Checkpoint(trunk.path, trunk.state.for_a_branch())


def copy_curves(trunk: Checkpoint, out: Path) -> None:
    """A branch's curves and totals begin with the trunk's steps."""
    with files.atomic_file(out / METRICS) as partial, partial.open("w", encoding="utf-8") as file:
        for record in each_record(trunk.run / METRICS):
            if record["step"] <= trunk.state.step:
                print(json.dumps(record, ensure_ascii=False), file=file)
