"""Writes that are whole or absent, and locks that die with their process."""

from __future__ import annotations

import errno
import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from minimind_ds.errors import InputError

PARTIAL = ".partial"
REPLACED = ".replaced"


def sync(path: Path) -> None:
    """Make a file or folder durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sibling(path: Path, suffix: str) -> Path:
    """A hidden name beside `path`."""
    return path.with_name(f".{path.name}{suffix}")


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """A full disk's error names no file. In this block it names `path`."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename in (None, str(sibling(path, PARTIAL))):
            error.filename = str(path)
        raise


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which takes the place of `path` if the block succeeds."""
    partial = sibling(path, PARTIAL)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with naming(path):
            yield partial
            sync(partial)
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a temporary folder, which is synced and takes the place of `path` if the block succeeds."""
    path = path.resolve()
    partial, replaced = sibling(path, PARTIAL), sibling(path, REPLACED)
    for leftover in (partial, replaced):
        shutil.rmtree(leftover, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for written in (*partial.iterdir(), partial):
            sync(written)
        if path.exists():
            path.rename(replaced)
        partial.rename(path)
        sync(path.parent)
        shutil.rmtree(replaced, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def write_json(path: Path, value: Any) -> None:
    """The file is written whole or not at all."""
    with atomic_file(path) as partial:
        partial.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object, or an error that names the file."""
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object")
    return value


def require_format(saved: dict[str, Any], supported: int, path: Path) -> None:
    """Refuse a format version that this release does not read."""
    version = saved.get("format_version")
    if version not in range(1, supported + 1):
        raise InputError(f"{path} has format {version}, and this release reads up to {supported}. Upgrade minimind-ds.")


def file_digest(path: Path) -> str:
    """SHA-256, in hexadecimal."""
    digest = hashlib.sha256()
    with path.open("rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def json_digest(value: Any) -> str:
    """The SHA-256 of `value` as JSON with sorted keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def try_lock(path: Path) -> BaseFileLock | None:
    """The lock, held until it is released or this process ends; or None if another process has it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path, blocking=False, thread_local=False)
    try:
        lock.acquire()
    except Timeout:
        return None
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        raise InputError(
            f"the disk of {path.parent} does not support file locking, without which two jobs could write there at "
            "once. Choose a folder on another disk, or mount this one with locking on."
        ) from None
    return lock


@contextmanager
def locked(path: Path, while_waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Wait until no other process is building `path`."""
    while (lock := try_lock(sibling(path, ".lock"))) is None:
        while_waiting()
        time.sleep(0.1)
    try:
        yield
    finally:
        lock.release()


def cache_entry(folder: Path, origin: Any, version: Any, variant: Any, suffix: str = "") -> Path:
    """The place for something that is made from `origin`, in that `version` of it, and in one of several ways."""
    return folder / ("-".join(json_digest(part)[:12] for part in (origin, version, variant)) + suffix)


def evict_older_versions(entry: Path) -> None:
    """Delete what was made from other versions of a `cache_entry`'s origin. A process that has one open keeps it."""
    origin, version, _ = entry.name.split("-")
    for other in [*entry.parent.glob(f"{origin}-*"), *entry.parent.glob(f".{origin}-*.lock")]:
        if other.name.split("-")[1] != version:
            shutil.rmtree(other, ignore_errors=True)
            with suppress(OSError):
                other.unlink()


def default_cache_dir() -> Path:
    """~/.cache/minimind-ds, or the same under XDG_CACHE_HOME."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "minimind-ds"
