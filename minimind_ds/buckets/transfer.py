"""Move many files between a bucket and this machine."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

from minimind_ds.buckets import client
from minimind_ds.buckets.address import Address
from minimind_ds.buckets.client import Entry, Progress
from minimind_ds.files import atomic_file
from minimind_ds.interrupts import ended_by_signals
from minimind_ds.terminal import printable

FILES_AT_ONCE = 4
QUIET_BYTES = 10**6
# A folder counts as a store, a checkpoint or a model once it has one of these. So they are moved last, in this order.
MANIFESTS = ("checksums.json", "adapter_config.json", "config.json", "store.json", "state.json")


def manifests_last(names: Iterable[str]) -> tuple[list[str], list[str]]:
    """Returns the other files, and then the manifests in their order."""
    names = sorted(names)
    manifests = [name for manifest in MANIFESTS for name in names if name.rpartition("/")[2] == manifest]
    return [name for name in names if name not in manifests], manifests


@contextmanager
def shown_progress(activity: str, size: int) -> Iterator[Progress]:
    """A large transfer gets a line, and on a terminal a bar too."""
    is_quiet = size < QUIET_BYTES
    if not is_quiet:
        print(printable(f"{activity} ({size / 1e6:,.0f} MB)"), file=sys.stderr, flush=True)
    with tqdm(total=size, unit="B", unit_scale=True, leave=False, disable=is_quiet or None) as bar:
        yield bar.update


def download_files(
    folder: Address, entries: Mapping[str, Entry], target: Path, on_done: Callable[[str], None] = lambda name: None
) -> None:
    """Downloads those files of `folder` into `target`. Each appears whole or not at all."""

    def download(name: str) -> None:
        with atomic_file(target / name) as partial:
            client.download(folder / name, partial, progress)
        on_done(name)

    if not entries:
        return
    others, manifests = manifests_last(entries)
    size = sum(entry.size for entry in entries.values())
    showing = shown_progress(f"fetching {folder}", size)
    with ended_by_signals(), showing as progress, ThreadPoolExecutor(FILES_AT_ONCE) as threads:
        for names in (others, manifests):
            list(threads.map(download, names))


def upload_folder(
    sources: Mapping[str, Path],
    folder: Address,
    there: Collection[str],
    progress: Progress,
    before_manifests: Callable[[], None],
) -> None:
    """Replaces the files that are `there` by `sources`. A reader finds the folder whole, or finds no manifest."""
    old_others, old_manifests = manifests_last(there)
    for name in [*reversed(old_manifests), *(name for name in old_others if name not in sources)]:
        client.delete(folder / name)
    others, manifests = manifests_last(sources)
    for name in others:
        client.upload(sources[name], folder / name, progress)
    before_manifests()
    for name in manifests:
        client.upload(sources[name], folder / name, progress)
