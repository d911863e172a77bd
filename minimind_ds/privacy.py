"""What is made from private files is private too: token stores, runs, models, reports and replies."""

from __future__ import annotations

import glob
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from minimind_ds.paths import is_in_bucket, is_open_folder, walk

GROUP, OTHERS = 0o070, 0o007
# A folder of ours, or a model's, counts as one thing: safetensors leaves even public weights readable by one user.
WHOLE_FOLDERS = ("run.json", "store.json", "config.json", "adapter_config.json")


_shut_out_now = ContextVar("shut out", default=0)


def shut_out(path: Path) -> int:
    """The permission bits of those who cannot read `path`. Our own files get our group, which may not be its group."""
    mask = _without_access(path, stat.S_IRGRP, stat.S_IROTH)
    for folder in path.resolve().parents:  # a private folder hides all that is in it
        mask |= _without_access(folder, stat.S_IXGRP, stat.S_IXOTH)
    return mask


def _without_access(path: Path, of_group: int, of_others: int) -> int:
    status = path.stat()
    if status.st_mode & of_others:
        return 0
    return OTHERS if status.st_mode & of_group and status.st_gid == os.getegid() else GROUP | OTHERS


def _read_through(name: str | Path) -> Iterator[Path]:
    """What a file, a folder or a glob stands for. A hub's name or a server's stands for nothing."""
    path = Path(name).expanduser()
    path = next(filter(os.path.isfile, path.parents), path)  # a part of an archive or of a workbook stands for it all
    for match in [path] if os.path.exists(path) else map(Path, glob.glob(str(path), recursive=True)):  # noqa: PTH110
        yield match
        if is_open_folder(match) and not any((match / mark).is_file() for mark in WHOLE_FOLDERS):
            yield from (one for one in walk(match) if not one.name.startswith("."))


@contextmanager
def as_private_as(inputs: Iterable[str | Path | None]) -> Iterator[None]:
    """In this block no new file can be read by anybody who cannot read all `inputs`.

    It sets the process's umask, which also holds for the files of trackers and of other libraries.
    """
    names = [name for name in inputs if name]
    mask = GROUP | OTHERS if any(map(is_in_bucket, names)) else 0  # who else may read a bucket is not known
    for path in (path for name in names for path in _read_through(name)):
        with suppress(OSError):  # whoever reads it will say what is wrong
            mask |= shut_out(path)
    earlier = os.umask(GROUP | OTHERS)
    os.umask(earlier | mask)
    token = _shut_out_now.set(mask)
    try:
        yield
    finally:
        _shut_out_now.reset(token)
        os.umask(earlier)


def keep_private(path: Path) -> None:
    """Inside `as_private_as`: do the same for an output that exists already, and for all that is in it."""
    lost = _shut_out_now.get()
    for one in [path, *path.rglob("*")] if lost else []:
        with suppress(OSError):  # it may be another user's
            if not one.is_symlink():
                one.chmod(one.stat().st_mode & ~lost)


@contextmanager
def only_for_the_owner(folder: Path) -> Iterator[None]:
    """Close `folder` to everybody else, and with it all that this block writes."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    earlier = os.umask(GROUP | OTHERS)
    try:
        folder.mkdir(exist_ok=True)
        folder.chmod(0o700)
        yield
    finally:
        os.umask(earlier)
