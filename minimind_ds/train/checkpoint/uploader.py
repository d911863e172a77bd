"""Keep a run's bucket up to date with its folder, in the background.

The bucket can be resumed from at every moment. What a checkpoint relies on goes before it, its manifest goes last, and
old checkpoints are deleted only after that.
"""

from __future__ import annotations

import json
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from minimind_ds.buckets import client
from minimind_ds.buckets.address import Address
from minimind_ds.buckets.claim import CLAIM, Claim, ClaimLost, lapse_seconds
from minimind_ds.buckets.copies import in_whole_folders
from minimind_ds.buckets.transfer import manifests_last, upload_folder
from minimind_ds.config.units import show_seconds
from minimind_ds.errors import RunError, first_line
from minimind_ds.model.folder import BASE, CHECKPOINT_STATE, CHECKSUMS, START, folder_of_step, numbered_checkpoints
from minimind_ds.run_files import ABANDONED, EVENTS, METRICS, RUN
from minimind_ds.train.checkpoint.folders import is_kept_for_good, manifest_of, steps_to_keep

# The folders of W&B and SwanLab are left out, since they may hold keys.
LOGS = (METRICS, EVENTS, ABANDONED, "report.html", "tensorboard/*", "logs/rank-*.log")
# `model` is last, since a reader takes it for the run's result.
LATER_FOLDERS = ("checkpoints/step-*.ruined*", "adapter-step-*", "model-step-*", "adapter", "model")
# These times are in units of a claim's lapse, which is 30 s by default.
POLL, RETRY, LOG_INTERVAL, WARNING_INTERVAL, PATIENCE = 1 / 30, 1 / 6, 2, 2, 20
MAX_SHARE_FOR_LOGS = 0.05  # of the time. A long run's metrics are large, and are uploaded whole


def is_log(name: str) -> bool:
    """Whether that file of a run is one of those that grow as it goes."""
    return any(Path("/", name).match(f"/{pattern}") for pattern in LOGS)


def step_of(name: str) -> int:
    """Returns the step of the checkpoint that a path within a run belongs to, or else 0."""
    found = re.match(r"checkpoints/step-(\d+)", name)
    return int(found[1]) if found else 0


def _manifest_name(folder: str) -> str:
    return CHECKPOINT_STATE if step_of(folder) else CHECKSUMS


def _parsed(content: bytes | None) -> dict[str, Any]:
    with suppress(ValueError, TypeError):
        return dict(json.loads(content or b""))
    return {}


def _manifest_of(folder: str, sources: dict[str, Path]) -> dict[str, Any]:
    path = sources.get(_manifest_name(folder))
    return _parsed(path.read_bytes() if path else None)


def _stamp(path: Path) -> tuple[int, int, int] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


@contextmanager
def _held_open(folder: Path) -> Iterator[dict[str, Path]]:
    """Yields paths to the folder's files that stay valid even if the run prunes or replaces it meanwhile."""
    with ExitStack() as stack:
        identity = folder.stat().st_ino
        paths = [path for path in folder.iterdir() if path.is_file() and not path.name.startswith(".")]
        opened = {path.name: stack.enter_context(path.open("rb")) for path in paths}
        if folder.stat().st_ino != identity:
            raise FileNotFoundError(folder)
        yield {name: Path(f"/proc/self/fd/{file.fileno()}") for name, file in opened.items()}


class Uploader:
    """Watches the folder from its creation until `close`. Training never waits for it, except in `catch_up`."""

    def __init__(
        self, folder: Path, address: Address, claim: Claim, warn: Callable[[str], None], say: Callable[[str], None]
    ) -> None:
        self._folder = folder
        self._address = address
        self._claim = claim
        self._warn = warn
        self._say = say
        self._lapse = lapse_seconds()
        # What the bucket holds, or may hold after an upload that broke off; and its whole folders' manifests.
        self._there = set(client.list_files(address)) - {CLAIM}
        self._manifests = {
            inner: _parsed(client.read(address / name))
            for name in in_whole_folders(self._there)
            if name == f"{(inner := name.rpartition('/')[0])}/{_manifest_name(inner)}"
        }
        self._record: dict[str, Any] = {}  # run.json, as it was uploaded
        self._stamps: dict[str, object] = {}  # of the logs, as they were uploaded
        self._best_step: int | None = None
        self._safe_since = time.time()  # when the bucket's newest checkpoint was saved
        self._behind_since: float | None = None
        self._last_progress = time.monotonic()
        # The bytes of this try at a folder, and of the furthest failed one. Sending those again is no progress.
        self._sent = self._sent_in_vain = 0
        self._problem: Exception | None = None
        self._requested_rounds = self._served_rounds = 0
        self._wake, self._closed = threading.Event(), threading.Event()
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._keep_uploading, self._watch)]
        for thread in self._threads:
            thread.start()

    @property
    def is_bucket_empty(self) -> bool:
        return not self._there

    def catch_up(self, is_hurried: Callable[[], bool]) -> None:
        """Waits for all to be uploaded, as long as bytes move. A bucket that is down gets a while to come back."""
        if self._closed.is_set():  # an earlier call has given up, and has said so
            return
        self._requested_rounds += 1
        self._last_progress = time.monotonic()
        self._wake.set()
        while self._served_rounds < self._requested_rounds:
            if isinstance(self._problem, ClaimLost):
                self._closed.set()
                raise ClaimLost(f"{self._problem} Its own last steps are in {self._folder}.")
            if time.monotonic() - self._last_progress > self._lapse * (1 if is_hurried() else PATIENCE):
                self._closed.set()
                raise RunError(
                    f"{self._trouble()} The rest is only on this machine, in {self._folder}. The same command here "
                    "uploads it."
                )
            time.sleep(0.01)

    def close(self) -> None:
        self._closed.set()
        self._wake.set()

    def _keep_uploading(self) -> None:
        uploaded, next_logs = None, 0.0
        while not self._closed.is_set():
            self._wake.clear()
            request, began = self._requested_rounds, time.monotonic()
            try:
                saved = [_stamp(path) for path in (self._folder / RUN, *self._folder.glob("checkpoints/*/state.json"))]
                if saved != uploaded or request > self._served_rounds or began >= next_logs:
                    self._behind_since = self._behind_since or began
                    seconds_for_logs = self._upload()
                    uploaded, self._served_rounds, self._behind_since, self._problem = saved, request, None, None
                    next_logs = began + max(LOG_INTERVAL * self._lapse, seconds_for_logs / MAX_SHARE_FOR_LOGS)
            except ClaimLost as error:
                self._problem = error
                return
            except Exception as error:  # also a folder that was pruned just as its turn came
                self._problem, self._sent_in_vain = error, max(self._sent, self._sent_in_vain)
            self._sent = 0
            self._wake.wait(self._lapse * (RETRY if self._problem else POLL))

    def _watch(self) -> None:
        """It has its own thread, since a request to a bucket that is down may hang for minutes."""
        last_warning = None
        while not self._closed.wait(self._lapse * POLL):
            now, since = time.monotonic(), self._behind_since
            is_stuck = (
                since and now - since > self._lapse and (self._problem or now - self._last_progress > self._lapse)
            )
            if is_stuck and (last_warning is None or now - last_warning > WARNING_INTERVAL * self._lapse):
                last_warning = now
                self._warn(f"{self._trouble()} The run goes on, and so do the tries.")
            elif since is None and last_warning is not None:
                last_warning = None
                self._say(f"{self._address} is up to date again")

    def _trouble(self) -> str:
        cause = str(self._problem)
        if not isinstance(self._problem, client.BucketError):
            cause = f"cannot upload to {self._address} ({first_line(self._problem) if self._problem else 'no answer'})."
        if step := max(self._whole_steps(), default=0):
            age = show_seconds(time.time() - self._safe_since)
            return f"{cause} The last safe checkpoint is that of step {step}, from {age} ago."
        return f"{cause} No checkpoint is safe yet."

    def _note_progress(self, count: int) -> None:
        self._sent += count
        if self._sent > self._sent_in_vain:
            self._last_progress = time.monotonic()

    def _note_progress_of_logs(self, count: int) -> None:
        if self._problem is None:  # else they have grown by our own warnings
            self._last_progress = time.monotonic()

    def _upload(self) -> float:
        """Brings the bucket up to date. Returns the seconds that the logs took."""
        if not (self._folder / RUN).is_file():
            return 0.0
        record = _parsed((self._folder / RUN).read_bytes())
        with ExitStack() as stack:
            folders = self._open_folders(stack)
            self._claim.require()
            # A resume takes its settings from run.json, so that goes first. But it says "finished" only at the end.
            is_early = record.get("status") == "finished" and folders
            self._upload_record(record | {"status": "running"} if is_early else record)
            began = time.monotonic()
            self._upload_logs()
            seconds = time.monotonic() - began
            for name, sources in folders.items():
                self._upload_folder(name, sources)
        self._upload_record(record)
        self._delete_old_checkpoints()
        return seconds

    def _upload_record(self, record: dict[str, Any]) -> None:
        if record != self._record:
            self._there.add(RUN)
            client.write(self._address / RUN, json.dumps(record, indent=2, ensure_ascii=False).encode())
            self._record = record

    def _open_folders(self, stack: ExitStack) -> dict[str, dict[str, Path]]:
        """Returns the files of each folder to upload, in order. A slow link skips the checkpoints in between."""

        def opened(*patterns: str) -> dict[str, dict[str, Path]]:
            paths = [path for pattern in patterns for path in sorted(self._folder.glob(pattern)) if path.is_dir()]
            return {path.relative_to(self._folder).as_posix(): stack.enter_context(_held_open(path)) for path in paths}

        newest = opened(*(f"checkpoints/{path.name}" for path in numbered_checkpoints(self._folder)[:1]))
        for name, sources in newest.items():
            self._best_step = _manifest_of(name, sources).get("state", {}).get("best_step")
        unsent = [
            path for path in numbered_checkpoints(self._folder) if f"checkpoints/{path.name}" not in self._manifests
        ]
        kept = [f"checkpoints/{path.name}" for path in reversed(unsent) if is_kept_for_good(manifest_of(path))]
        folders = opened(BASE, START, f"checkpoints/step-{self._best_step}", *kept) | newest | opened(*LATER_FOLDERS)
        return {name: one for name, one in folders.items() if _manifest_of(name, one) != self._manifests.get(name)}

    def _upload_logs(self) -> None:
        for path in (path for pattern in LOGS for path in sorted(self._folder.glob(pattern))):
            name, stamp = path.relative_to(self._folder).as_posix(), _stamp(path)
            if self._stamps.get(name) != stamp:
                self._there.add(name)
                client.upload(path, self._address / name, self._note_progress_of_logs)
                self._stamps[name] = stamp

    def _upload_folder(self, name: str, sources: dict[str, Path]) -> None:
        content, earlier = _manifest_of(name, sources), self._manifests.get(name)
        if earlier and step_of(name) and content.get("files") == earlier.get("files"):  # only the state has changed
            client.upload(sources[CHECKPOINT_STATE], self._address / name / CHECKPOINT_STATE, self._note_progress)
        else:
            there = self._files_in(name)
            self._manifests.pop(name, None)
            self._there |= {f"{name}/{file}" for file in sources}
            upload_folder(sources, self._address / name, there, self._note_progress, self._claim.require)
        self._manifests[name] = content
        self._sent = self._sent_in_vain = 0
        if name == f"checkpoints/step-{max(self._whole_steps(), default=0)}":
            self._safe_since = sources[CHECKPOINT_STATE].stat().st_mtime

    def _files_in(self, folder: str) -> list[str]:
        return [name.removeprefix(f"{folder}/") for name in self._there if name.startswith(f"{folder}/")]

    def _whole_steps(self) -> dict[int, dict[str, Any]]:
        """Returns the manifests of the checkpoints that a resume could take from the bucket."""
        manifests = dict(self._manifests)
        return {step_of(name): one for name, one in manifests.items() if name == f"checkpoints/step-{step_of(name)}"}

    def _delete_old_checkpoints(self) -> None:
        """The bucket keeps what a disk would, among the checkpoints that have reached it."""
        ruined = [one.get("files") for name, one in self._manifests.items() if ".ruined" in name]
        sound = {
            step: manifest
            for step, manifest in self._whole_steps().items()
            if manifest.get("files") not in ruined or folder_of_step(self._folder, step).is_dir()
        }
        kept = {f"checkpoints/step-{step}" for step in steps_to_keep(sound, self._best_step)}
        folders = {name.rpartition("/")[0] for name in self._there}
        doomed = {name for name in folders if name == f"checkpoints/step-{step_of(name)}"} - kept
        for name in sorted(doomed | (folders & {START} if self._best_step else set())):
            self._claim.require()
            self._manifests.pop(name, None)
            others, manifests = manifests_last(self._files_in(name))
            for file in (*reversed(manifests), *others):
                client.delete(self._address / name / file)
                self._there.remove(f"{name}/{file}")
