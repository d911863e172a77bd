"""Data sets on Hugging Face and ModelScope. The hubs' own clients download them, and heed their mirrors and tokens."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from minimind_ds.errors import InputError, first_line
from minimind_ds.files import default_cache_dir, json_digest, locked, read_json, write_json
from minimind_ds.interrupts import ended_by_signals

ADDRESS = re.compile(
    r"(?P<hub>hf|ms)://datasets/(?P<repository>\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(?P<revision>refs/(?:convert/\w+|pr/\d+)|[^/]+))?(?:/(?P<path>.*))?"
)
TIMEOUT_SECONDS = 20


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
        return f"{self.hub}://datasets/{self.repository}{f'@{self.revision}' * bool(self.revision)}"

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
        """Where the file is on this machine. The clients lock it, so only one process downloads it."""
        with self._explained():
            if self.hub == "hf":
                from huggingface_hub import hf_hub_download

                return Path(hf_hub_download(self.repository, file, repo_type="dataset", revision=snapshot.revision))
            from modelscope_hub import HubApi

            # Else the client asks a cloud's metadata service where this machine is.
            os.environ.setdefault("MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "false")
            # The client would replace a branch's file when that changes, and a stopped run may still need it.
            size, digest = snapshot.files[file]
            cache = Path(os.environ.get("MODELSCOPE_CACHE", "~/.cache/modelscope")).expanduser()
            folder = cache / "minimind-ds" / self.repository / json_digest(digest or snapshot.revision)[:16]
            if (folder / file).is_file() and (folder / file).stat().st_size == size:
                return folder / file
            checks: dict[str, Any] = {"expected_sha256": digest or None, "file_size": size}
            return Path(
                HubApi().download_file(
                    self.repository, "dataset", file, revision=self.revision or None, local_dir=folder, **checks
                )
            )

    def _from_hugging_face(self, pinned: str | None) -> Snapshot:
        from huggingface_hub import HfApi

        # One request. The listing of a tree comes in pages, whose links may lead away from a mirror.
        revision = pinned or unquote(self.revision) or None
        info = HfApi().dataset_info(self.repository, revision=revision, files_metadata=True, timeout=TIMEOUT_SECONDS)
        return Snapshot(str(info.sha), {file.rfilename: (file.size or 0, "") for file in info.siblings or []})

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
            with ended_by_signals():  # the next call downloads what is missing
                yield
        except Exception as error:
            status = getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "status_code", 0)
            if type(error).__name__ == "GatedRepoError" or status == 403:
                raise InputError(
                    f"{self} is gated. Ask for access on its page on {hub.name}, and set {hub.token} to a token of "
                    "that account."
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


def is_address(name: str) -> bool:
    """Whether it names something on another machine."""
    return bool(re.match(r"[a-z][a-z\d]+://", name))


def parse(address: str) -> tuple[DataSet, str]:
    """The data set, and the path or the pattern within it."""
    if not (found := ADDRESS.fullmatch(address)):
        raise InputError(
            f"{address} is no address of a data set. Write hf://datasets/OWNER/NAME or ms://datasets/OWNER/NAME, "
            "and after it any /PATH. Download other data first."
        )
    return DataSet(found["hub"], found["repository"], found["revision"] or ""), (found["path"] or "").strip("/")


def revisions_of(names: Iterable[str], recorded: Mapping[str, str]) -> dict[str, str]:
    """For a run to record: of each data set among `names`, the revision that it has `recorded`, or else the newest."""
    data_sets = dict.fromkeys(parse(name)[0] for name in names if is_address(name))
    return {str(one): recorded.get(str(one)) or one.snapshot({}).revision for one in data_sets}
