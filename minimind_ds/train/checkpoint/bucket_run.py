"""A run that lives in a bucket. It trains in a folder on rank 0's disk, which is fetched first and then uploaded."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from minimind_ds import files
from minimind_ds.buckets import client, copies
from minimind_ds.buckets.address import Address
from minimind_ds.buckets.claim import CLAIM, Claim
from minimind_ds.buckets.transfer import download_files
from minimind_ds.errors import InputError, MinimindError
from minimind_ds.model.folder import BASE, CHECKPOINT_STATE, START
from minimind_ds.privacy import only_for_the_owner
from minimind_ds.run_files import PRODUCER, RUN
from minimind_ds.runtime.signals import StopRequest
from minimind_ds.train.checkpoint.uploader import Uploader, is_log, step_of
from minimind_ds.train.logs.console import Console

FETCHED_FOLDERS = (BASE, START, "model", "adapter")


class BucketRun:
    """Only rank 0 has one. It is used inside `opened`."""

    def __init__(self, address: Address, folder: Path, console: Console, stop: StopRequest) -> None:
        self._address = address
        self._folder = folder
        self._console = console
        self._stop = stop
        self._claim = Claim(address, on_loss=lambda: stop.request("another writer"))
        # The ids of the claims under which the local folder was written.
        self._own_claims = files.sibling(folder, ".claims")
        self._uploader: Uploader | None = None

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Claims the run and fetches it. At the block's end, all that is not yet in the bucket is uploaded."""
        self._require_run_or_nothing()
        with self._local_lock():
            known = self._own_claims.read_text().split() if self._own_claims.is_file() else []
            last_writer = self._claim.await_turn(self._console.say, is_known_dead=known.__contains__)
            if last_writer in known:  # noted first, so that a kill at any moment leaves the folder ours
                self._own_claims.write_text(f"{last_writer} {self._claim.id}")
            self._claim.take()
            try:
                self._fetch(is_up_to_date=last_writer in known)
                with self._uploading():
                    yield
            finally:
                is_unused = self._uploader is not None and self._uploader.is_bucket_empty
                self._claim.release(leave_no_trace=is_unused)

    def fetch_checkpoint(self, path: Path) -> None:
        """Completes a checkpoint of which only the state has been fetched so far."""
        with suppress(InputError):  # a damaged state is reported by whoever reads it
            names = files.read_json(path / CHECKPOINT_STATE).get("files", {})
            if all((path / name).is_file() for name in names):
                return
        remote = self._address / path.relative_to(self._folder).as_posix()
        there = client.list_files(remote)
        download_files(remote, {name: there[name] for name in there if not (path / name).is_file()}, path)

    def upload_all(self) -> None:
        """Waits until the bucket has the folder as it is now."""
        assert self._uploader is not None
        self._uploader.catch_up(is_hurried=lambda: bool(self._stop.reason))

    def _require_run_or_nothing(self) -> None:
        with suppress(ValueError, TypeError, KeyError):
            if json.loads(client.read(self._address / RUN) or b"")["producer"] == PRODUCER:
                return
        if client.list_files(self._address).keys() - {CLAIM}:
            raise InputError(f"{self._address} is not empty, and is not a run of minimind-ds. Choose another --out.")

    @contextmanager
    def _local_lock(self) -> Iterator[None]:
        with only_for_the_owner(self._folder.parent):
            lock = files.try_lock(files.sibling(self._folder, ".lock"))
        if lock is None:
            raise InputError(f"another process is training in {self._address}. Stop it, or choose another --out.")
        try:
            yield
        finally:
            lock.release()

    def _fetch(self, is_up_to_date: bool) -> None:
        """Keeps the local folder if nobody else has written since, for it may be ahead of the bucket."""
        there = copies.list_run(self._address)
        newest_there = max(map(step_of, there), default=0)
        newest_here = max((step_of(f"checkpoints/{one.name}") for one in self._folder.glob("checkpoints/*")), default=0)
        if is_up_to_date and newest_here >= newest_there and (self._folder / RUN).is_file():
            return
        self._own_claims.unlink(missing_ok=True)
        if newest_here > newest_there:
            self._keep_aside()
        shutil.rmtree(self._folder, ignore_errors=True)

        def is_needed(name: str) -> bool:
            folder, _, file = name.rpartition("/")
            return name == RUN or is_log(name) or folder in FETCHED_FOLDERS or file == CHECKPOINT_STATE

        download_files(self._address, {name: there[name] for name in there if is_needed(name)}, self._folder)
        self._own_claims.write_text(self._claim.id)

    def _keep_aside(self) -> None:
        aside = self._folder.with_name(f"{self._folder.name}.earlier")
        shutil.rmtree(aside, ignore_errors=True)
        self._folder.rename(aside)
        self._console.warn(
            f"{self._address} has been changed from elsewhere, and the run goes on from what is there. This machine "
            f"had later steps, which are kept in {aside}"
        )

    @contextmanager
    def _uploading(self) -> Iterator[None]:
        self._uploader = Uploader(self._folder, self._address, self._claim, self._console.warn, self._console.say)
        try:
            yield
        except Exception:
            try:
                self._uploader.catch_up(is_hurried=lambda: True)
            except MinimindError as error:  # it must not hide why the run has failed
                self._console.warn(str(error))
            raise
        else:
            self.upload_all()
        finally:
            self._uploader.close()
