"""Own a run folder: its lock, run.json, and the line-by-line logs. Only rank 0 does."""

from __future__ import annotations

import json
import math
import mmap
import os
import threading
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from minimind_ds import files, run_files
from minimind_ds.errors import InputError
from minimind_ds.model.folder import OPTIMIZER
from minimind_ds.run_files import EVENTS, METRICS, RUN

LOCK = ".lock"


class JsonLines:
    """Each line is flushed at once. Lines that a full disk refuses wait for the next write."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._unwritten = b""
        self._lock = threading.RLock()  # warnings come from other threads too

    def append(self, record: dict[str, Any]) -> None:
        """Add a line."""
        with self._lock:
            self._unwritten += _line(record)
            self.flush()

    def flush(self, durably: bool = False) -> None:
        """Write what is waiting."""
        with self._lock, suppress(OSError), self.path.open("ab", buffering=0) as file:
            while self._unwritten:
                self._unwritten = self._unwritten[file.write(self._unwritten) :]
            if durably:
                os.fsync(file.fileno())

    def rewind(self, step: int, keep_in: Path | None = None) -> dict[str, Any] | None:
        """Take out the steps after `step`, and return the last record that stays. Only the file's end is read."""
        self.flush()
        self._unwritten = b""
        if not self.path.is_file() or not self.path.stat().st_size:
            return None
        with self.path.open("r+b") as file:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                last, end = _last_record_up_to(step, content)
                taken_out = content[end : content.rfind(b"\n") + 1]
            if keep_in and taken_out:
                with suppress(OSError), keep_in.open("ab") as kept:
                    kept.write(taken_out)
            file.truncate(end)
        return last


def _last_record_up_to(step: int, content: mmap.mmap) -> tuple[dict[str, Any] | None, int]:
    """The record, and where its line ends."""
    end = content.rfind(b"\n") + 1  # a line without its newline was cut off
    while end:
        start = content.rfind(b"\n", 0, end - 1) + 1
        record = run_files.parse_line(content[start:end])
        if record and record["step"] <= step and "seconds" in record:
            return record, end
        end = start
    return None, 0


def _line(record: dict[str, Any]) -> bytes:
    finite = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in record.items()}
    return json.dumps(finite, ensure_ascii=False).encode(errors="replace") + b"\n"


def _is_harmless(entry: Path) -> bool:
    """What a shell, a file system or an earlier start may leave in a folder that holds no run yet."""
    if entry.name == "checkpoints":
        return all((path / "state.json").is_file() for path in entry.glob("*"))
    if entry.name == "logs":
        return all(path.name.startswith("rank-") for path in entry.glob("*"))
    return entry.name in (LOCK, "lost+found", f".{RUN}{files.PARTIAL}") or entry.suffix in (".log", ".out", ".err")


def _has_lost_its_run_json(path: Path) -> bool:
    """A crash can leave it empty. Nothing in it is needed to resume, so it is written anew."""
    with suppress(InputError):
        files.read_json(path / RUN)
        return False
    has_checkpoint = any(path.glob(f"checkpoints/step-*/{OPTIMIZER}"))
    return has_checkpoint or ((path / RUN).is_file() and not (path / RUN).stat().st_size and (path / "logs").is_dir())


class RunFolder:
    """A run folder, locked until `close`. A folder that holds something else is refused."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metrics, self.events = JsonLines(path / METRICS), JsonLines(path / EVENTS)
        self.info: dict[str, Any] = {
            "producer": run_files.PRODUCER,
            "format_version": run_files.FORMAT_VERSION,
            "id": uuid.uuid4().hex[:12],
        }
        try:
            self._made_here = not path.exists()
            if path.exists() and not _has_lost_its_run_json(path):
                self._adopt()
            lock = files.try_lock(path / LOCK)
        except OSError as error:
            raise InputError(f"cannot write to {path}: {error.strerror}. Choose another --out.") from None
        if lock is None:
            raise InputError(f"another process is training in {path}. Stop it, or choose another --out.")
        self._lock = lock

    def _adopt(self) -> None:
        path = self.path
        if (path / RUN).exists():
            self.info = run_files.read_run(path)
        elif not path.is_dir() or not all(map(_is_harmless, path.iterdir())):
            raise InputError(f"{path} is not empty, and is not a run folder of minimind-ds. Choose another --out.")

    def update(self, **fields: Any) -> None:
        """Change these fields of run.json."""
        self.info |= fields
        files.write_json(self.path / RUN, self.info)

    def close(self) -> None:
        """Release the lock. A run that was refused before it began leaves nothing behind."""
        if all(entry.name == LOCK for entry in self.path.glob("*")):
            with suppress(OSError):
                (self.path / LOCK).unlink()
                if self._made_here:
                    self.path.rmdir()
        self._lock.release()
