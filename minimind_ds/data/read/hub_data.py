"""Data sets on Hugging Face and ModelScope. The hubs' own clients download them, and heed their mirrors and tokens."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from minimind_ds.errors import InputError, first_line
from minimind_ds.files import default_cache_dir, json_digest, locked, read_json, write_json
from minimind_ds.hub import downloading
from minimind_ds.interrupts import ended_by_signals
from minimind_ds.paths import is_address, is_in_bucket

ADDRESS = re.compile(
    r"(?P<hub>hf|ms)://datasets/(?P<repository>\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(?P<revision>refs/(?:convert/\w+|pr/\d+)|[^/]+))?(?:/(?P<path>.*))?"
)
TIMEOUT_SECONDS = 20
MAX_TRUSTED_FILES = 1000  # Hugging Face may cut a longer list short, or leave it empty


class Hub(NamedTuple):
    """What messages say of a hub."""

    name: str
    token: str
    endpoint: str


HUBS = {
    "hf": Hub("Hugging Face", "HF_TOKEN", "HF_ENDPOINT"),
    "ms": Hub("ModelScope", "MODELSCOPE_API_TOKEN", "MODELSCOPE_ENDPOINT"),
}


class Unreachable(InputError):
    """The hub gave no answer, as against refusing."""


class Snapshot(NamedTuple):
    """A data set's files at one time."""

    revision: str  # a commit. ModelScope's client tells none, so there it is a digest of `files`
    files: dict[str, tuple[int, str]]  # by the path: the size, and on ModelScope the SHA-256


@dataclass(frozen=True)
class DataSet:
    """One on a hub, as the user has named it."""

    hub: str  # a key of HUBS
    repository: str
    revision: str  # a branch, a tag or a commit; empty for the default branch

    def __str__(self) -> str:
        return f"{self.hub}://datasets/{self.repository}{f'@{self.revision}' if self.revision else ''}"

    def snapshot(self, recorded: Mapping[str, str]) -> Snapshot:
        """At the revision that a run has `recorded`, else the newest. With no network, the last that was seen."""
        pinned = recorded.get(str(self))
        if pinned and (known := self._known(pinned)):
            return known
        try:
            with self._explained():
                snapshot = self._from_hugging_face(pinned) if self.hub == "hf" else self._from_modelscope()
        except Unreachable:
            if not pinned and (known := self._known(self.revision)):
                return known
            raise
        for revision in {snapshot.revision, pinned or self.revision}:
            with locked(self._note(revision)):  # all ranks of a machine come here at once
                write_json(self._note(revision), snapshot._asdict())
        return snapshot

    def download(self, snapshot: Snapshot, file: str) -> Path:
        """Where the file is on this machine. Only one of its processes downloads it."""
        with self._explained():
            if self.hub == "hf":
                from huggingface_hub import hf_hub_download

                with downloading(self.repository, "dataset"):
                    return Path(hf_hub_download(self.repository, file, repo_type="dataset", revision=snapshot.revision))
            from modelscope_hub import HubApi

            # Else the client asks a cloud's metadata service where this machine is.
            os.environ.setdefault("MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "false")
            # The client would replace a branch's file when that changes, and a stopped run may still need it.
            size, digest = snapshot.files[file]
            cache = Path(os.environ.get("MODELSCOPE_CACHE", "~/.cache/modelscope")).expanduser()
            folder = cache / "minimind-ds" / self.repository / json_digest(digest or snapshot.revision)[:16]
            options: dict[str, Any] = {"expected_sha256": digest or None, "file_size": size, "local_dir": folder}

            def is_whole() -> bool:
                return (folder / file).is_file() and (folder / file).stat().st_size == size

            # The client has a lock too, but those who wait for it give up after ten minutes.
            with nullcontext() if is_whole() else locked(folder):
                if not is_whole():
                    HubApi().download_file(self.repository, "dataset", file, revision=self.revision or None, **options)
            return folder / file

    def _from_hugging_face(self, pinned: str | None) -> Snapshot:
        from huggingface_hub.hf_api import HfApi, RepoFile

        # One request, if that will do. A tree is listed in pages, whose links may lead away from a mirror.
        revision = pinned or unquote(self.revision) or None
        info = HfApi().dataset_info(self.repository, revision=revision, files_metadata=True, timeout=TIMEOUT_SECONDS)
        files = {file.rfilename: (file.size or 0, "") for file in info.siblings or []}
        if not 0 < len(files) < MAX_TRUSTED_FILES:
            tree = HfApi().list_repo_tree(self.repository, recursive=True, revision=info.sha, repo_type="dataset")
            files = {entry.path: (entry.size, "") for entry in tree if isinstance(entry, RepoFile)}
        return Snapshot(str(info.sha), files)

    def _from_modelscope(self) -> Snapshot:
        from modelscope_hub import HubApi

        listed = HubApi().list_repo_files(self.repository, "dataset", revision=self.revision or None)
        files = {file.path.lstrip("/"): (file.size, file.sha256 or "") for file in listed if not file.is_dir}
        return Snapshot(json_digest(files)[:40], files)

    def _note(self, revision: str) -> Path:
        return default_cache_dir() / "hubs" / f"{json_digest([self.hub, self.repository, revision])[:24]}.json"

    def _known(self, revision: str) -> Snapshot | None:
        return Snapshot(**read_json(self._note(revision))) if self._note(revision).is_file() else None

    @contextmanager
    def _explained(self) -> Iterator[None]:
        hub = HUBS[self.hub]
        try:
            with ended_by_signals():  # the next call downloads the files that are not whole
                yield
        except Exception as error:
            status = getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "status_code", 0)
            if type(error).__name__ == "GatedRepoError":
                raise InputError(
                    f"{self} is gated. Ask for access on its page on {hub.name}, and set {hub.token} to a token of "
                    "that account."
                ) from None
            if status == 403:
                raise InputError(
                    f"{hub.name} refused to supply {self} (403). That may pass, so try again. If it is gated, "
                    f"ask for access on its page, and set {hub.token} to a token of that account."
                ) from None
            if status in (400, 401, 404):
                raise InputError(
                    f"{hub.name} has no {self}, or does not show it to you. Check the name and any revision, and set "
                    f"{hub.token} if it is private."
                ) from None
            if isinstance(error, OSError) and error.filename:
                raise  # the disk's fault, and not the hub's
            raise Unreachable(
                f"{hub.name} did not supply {self} ({first_line(error)}). Try again, or set {hub.endpoint} to a mirror."
            ) from None


def parse(address: str) -> tuple[DataSet, str]:
    """The data set, and the path or the pattern within it."""
    if not (found := ADDRESS.fullmatch(address)):
        raise InputError(
            f"{address} is no address of a data set. Write hf://datasets/OWNER/NAME or ms://datasets/OWNER/NAME, "
            "and after it any /PATH. A bucket's address begins with s3://, gs:// or hf://buckets/."
        )
    return DataSet(found["hub"], found["repository"], found["revision"] or ""), (found["path"] or "").strip("/")


def revisions_of(names: Iterable[str], recorded: Mapping[str, str]) -> dict[str, str]:
    """Returns each data set's revision, which is the one that the run has `recorded`, or else the newest."""
    data_sets = dict.fromkeys(parse(name)[0] for name in names if is_address(name) and not is_in_bucket(name))
    return {str(one): recorded.get(str(one)) or one.snapshot({}).revision for one in data_sets}
