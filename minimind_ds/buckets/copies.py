"""This machine's copies of what commands read from buckets. A file is fetched again only if it has changed."""

from __future__ import annotations

import re
import shutil
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from minimind_ds.buckets import client
from minimind_ds.buckets.address import Address
from minimind_ds.buckets.client import Entry
from minimind_ds.buckets.transfer import download_files
from minimind_ds.errors import InputError
from minimind_ds.files import default_cache_dir, json_digest, locked
from minimind_ds.privacy import only_for_the_owner

RUN, CHECKPOINT_STATE = "run.json", "state.json"
PART_OF_A_RUN = re.compile(r"/(checkpoints/[^/]+|best|base|(model|adapter)(-step-\d+)?)$")
# These tell which weights a run stands for, and whose base they are.
OUTLINE = (RUN, "checkpoints/*/state.json", "model/config.json", "model/tokenizer*", "base/config.json")


def _root() -> Path:
    return default_cache_dir() / "buckets"


def path_of(address: Address) -> Path:
    """Returns where its copy is, or would be."""
    return _root() / address.scheme / address.path


def address_of(name: str | Path) -> Address | None:
    """Returns the address that `name` is, or that it is the copy of."""
    return Address.of(shown(str(name)))


def shown(text: str) -> str:
    """Returns the text with addresses in place of the paths of their copies."""
    return re.sub(rf"{re.escape(str(_root()))}/({'|'.join(client.STORES)})/", r"\1://", text)


def fetch(folder: Address, there: Mapping[str, Entry], wanted: Iterable[str]) -> Path:
    """Brings the copies of the `wanted` files up to date, and returns the folder's. `there` is its listing."""

    def note(name: str) -> Path:
        return _root() / "versions" / json_digest(str(folder / name))[:32]

    def is_current(name: str) -> bool:
        with suppress(OSError):
            return (target / name).stat().st_size == there[name].size and note(name).read_text() == there[name].version
        return False

    def remember(name: str) -> None:
        note(name).write_text(there[name].version)

    target, wanted = path_of(folder), list(wanted)
    # All ranks of a machine come here at once, and one of them downloads.
    with only_for_the_owner(_root()), locked(_root() / "versions" / json_digest(folder.bucket)[:32]):
        target.mkdir(parents=True, exist_ok=True)
        download_files(folder, {name: there[name] for name in wanted if not is_current(name)}, target, remember)
    return target


def _forget_all_but(copy: Path, names: Iterable[str], recursive: bool) -> None:
    """Removes the copies of what has left the bucket, such as a checkpoint that was pruned."""
    kept = {path for name in names for path in (copy / name, *(copy / name).parents)}
    for path in list(copy.rglob("[!.]*") if recursive else copy.glob("[!.]*")):
        if path not in kept and path.is_file():
            path.unlink(missing_ok=True)
        elif path not in kept and recursive:
            shutil.rmtree(path, ignore_errors=True)


def in_whole_folders(there: Collection[str]) -> list[str]:
    """Leaves out the files of a run's checkpoints and models that are still on their way."""

    def is_whole(folder: str) -> bool:
        marks = [CHECKPOINT_STATE] if folder.startswith("checkpoints/step-") else ["config.json", "adapter_config.json"]
        return not PART_OF_A_RUN.search(f"/{folder}") or any(f"{folder}/{mark}" in there for mark in marks)

    return [name for name in there if is_whole(name.rpartition("/")[0])]


def list_run(run: Address) -> dict[str, Entry]:
    """Returns the files of a run, as far as they are of use to a reader."""
    there = client.list_files(run)
    return {name: there[name] for name in in_whole_folders(there)}


def fetch_folder(address: Address, patterns: Sequence[str]) -> Path:
    """Returns the copy of a file or a folder. Of a folder it fetches the own files that match `patterns`.

    For a file, those beside it are fetched too. For a run or a part of one, so is the run's outline.
    """
    inner = PART_OF_A_RUN.search("/".join(["", *address.parts]))
    run = Address(address.scheme, address.bucket, address.parts[: -inner[0].count("/")]) if inner else address
    if client.read(run / RUN) is not None:
        there, within = list_run(run), f"{inner[1]}/" if inner else ""
        wanted = _matching(there, [*OUTLINE, *(within + pattern for pattern in patterns)])
        _forget_all_but(path_of(run), there, recursive=True)
        fetch(run, there, wanted)
        return path_of(address)

    try:
        folder, there = address, client.list_files(address, recursive=False)
    except client.NotFound:
        raise InputError(f"{address} does not exist. Check the bucket and the path.") from None
    if is_file := "" in there:
        folder, there = address.parent, client.list_files(address.parent, recursive=False)
    _forget_all_but(path_of(folder), there, recursive=False)
    beside = [name for name in _matching(there, patterns) if not (is_file and name.endswith(".safetensors"))]
    fetch(folder, there, {*beside, address.name} if is_file else beside)
    return path_of(address)


def _matching(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    return [
        name
        for name in names
        if any(fnmatchcase(name, pattern) and name.count("/") == pattern.count("/") for pattern in patterns)
    ]
