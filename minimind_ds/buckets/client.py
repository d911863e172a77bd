"""List, read, write and delete the files of a bucket. fsspec does the work, with each store's own credentials."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from minimind_ds.buckets.address import Address
from minimind_ds.errors import InputError, first_line, missing_extra

# An upload holds a few parts of this size in memory, however large the file is.
PART_BYTES = 16 << 20
PARTS_AT_ONCE = 3
Progress = Callable[[int], object]  # gets the number of bytes that have just been moved


class Store(NamedTuple):
    """What differs between the kinds of bucket."""

    package: str
    variables: str  # that the user should check
    options: dict[str, Any]  # of its file system
    transfer_options: dict[str, Any]
    version_key: str  # among a file's details: what changes with its content


S3_SETTINGS = {
    # The checksums that Amazon's client sends by default are refused by many other S3 servers.
    "request_checksum_calculation": "when_required",
    "response_checksum_validation": "when_required",
    "retries": {"total_max_attempts": 1},  # s3fs repeats a failed request itself
}
STORES = {
    "s3": Store(
        "s3fs",
        "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and, for another store than Amazon's, AWS_ENDPOINT_URL",
        {"config_kwargs": S3_SETTINGS, "max_concurrency": PARTS_AT_ONCE, "fixed_upload_size": True},
        {"chunksize": PART_BYTES},
        "ETag",
    ),
    "gs": Store("gcsfs", "GOOGLE_APPLICATION_CREDENTIALS", {}, {"chunksize": PART_BYTES}, "generation"),
    "hf": Store("huggingface_hub", "HF_TOKEN", {}, {}, "xet_hash"),
}


class BucketError(InputError):
    """A bucket could not be reached, or refused."""


class NotFound(BucketError):
    """The file or the bucket does not exist."""


class Entry(NamedTuple):
    """A file in a bucket."""

    size: int
    version: str


@functools.cache
def file_system(scheme: str) -> Any:
    """Returns the store's client, which all threads share."""
    import fsspec

    store = STORES[scheme]
    if importlib.util.find_spec(store.package) is None:
        raise missing_extra(store.package, f"an address in {scheme}://")
    return fsspec.filesystem(scheme, skip_instance_cache=True, use_listings_cache=False, **store.options)


@contextmanager
def _request(verb: str, address: Address) -> Iterator[Any]:
    """Yields the client, and turns its many kinds of error into ours."""
    try:
        client = file_system(address.scheme)
        client.invalidate_cache()  # another machine may have written meanwhile
        yield client
    except InputError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and str(error.filename).startswith("/"):
            raise  # the disk's fault, and not the bucket's
        kind = NotFound if isinstance(error, FileNotFoundError) else BucketError
        raise kind(
            f"cannot {verb} {address} ({first_line(error)}). Check that the bucket exists, and "
            f"{STORES[address.scheme].variables}."
        ) from None


def list_files(folder: Address, recursive: bool = True) -> dict[str, Entry]:
    """Returns the files by their paths within `folder`. If that is itself a file, its path is empty.

    A missing bucket raises `NotFound`. So does a missing folder, unless the listing is recursive.
    """
    with _request("list", folder) as client:
        found = client.find(folder.path, detail=True).values() if recursive else client.ls(folder.path, detail=True)
    entries = {}
    for info in found:
        name = info["name"].removeprefix(folder.path)
        # Some programs mark a folder by an empty file. And no name may lead out of the folder that it is copied to.
        is_plain = name[:1] in ("", "/") and not {"", ".", ".."} & set(name.split("/")[1:])
        if info["type"] == "file" and is_plain:
            entries[name[1:]] = Entry(info["size"], str(info[STORES[folder.scheme].version_key]))
    return entries


def read(file: Address) -> bytes | None:
    """Returns a small file's content, or None if it does not exist."""
    with suppress(NotFound), _request("read", file) as client:
        return bytes(client.cat_file(file.path))
    return None


def write(file: Address, content: bytes) -> None:
    """Writes a small file. Like any upload, it appears whole or not at all."""
    with _request("write", file) as client:
        client.pipe_file(file.path, content)


def delete(file: Address) -> None:
    """Deletes the file, if it exists."""
    with suppress(NotFound), _request("delete", file) as client:
        client.rm_file(file.path)


def upload(source: Path, file: Address, progress: Progress) -> None:
    with _request("write", file) as client:
        client.put_file(str(source), file.path, callback=_callback(progress), **STORES[file.scheme].transfer_options)


def download(file: Address, target: Path, progress: Progress) -> None:
    with _request("read", file) as client:
        client.get_file(file.path, str(target), callback=_callback(progress), **STORES[file.scheme].transfer_options)


def _callback(progress: Progress) -> Any:
    from fsspec.callbacks import Callback

    callback = Callback()
    callback.relative_update = lambda inc=1: progress(inc)
    return callback


def require_private(address: Address) -> None:
    """A new bucket of Hugging Face is public unless its owner says otherwise. The other stores' are private."""
    if address.scheme != "hf":
        return
    from huggingface_hub import HfApi

    with _request("open", address):
        if not HfApi().bucket_info(address.bucket.removeprefix("buckets/")).private:
            raise InputError(
                f"everybody can read hf://{address.bucket}, so nothing is written there. Make it private in its "
                "settings. To publish a model, use `minimind-ds export --public`."
            )
