"""Put a token store into a bucket."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from pydantic import ValidationError

from minimind_ds.buckets import client
from minimind_ds.buckets.address import Address
from minimind_ds.buckets.claim import CLAIM, Claim
from minimind_ds.buckets.transfer import shown_progress, upload_folder
from minimind_ds.data.store.token_store import MANIFEST, STORE_FILES, Manifest, TokenStore
from minimind_ds.errors import InputError


@contextmanager
def uploading_to(
    address: Address, sources: list[str], say: Callable[[str], None]
) -> Iterator[Callable[[TokenStore], None]]:
    """Yields a function that uploads the store of `sources`. The place is checked now, before any work is done."""
    there = client.list_files(address).keys() - {CLAIM}
    # An upload that broke off has left no manifest. Its first file is checksums.bin, which nothing else would have.
    if there and (there - set(STORE_FILES) or not there & {MANIFEST, "checksums.bin"}):
        raise InputError(f"{address} is not empty, and is not a token store. Choose another --out.")
    earlier = None
    with suppress(ValidationError):
        earlier = Manifest.model_validate_json(client.read(address / MANIFEST) or b"")
        earlier.require_sources(sources, str(address))

    def upload(store: TokenStore) -> None:
        if earlier == store.manifest:
            return
        files = {name: store.path / name for name in STORE_FILES if (store.path / name).is_file()}
        with shown_progress(f"uploading {address}", sum(file.stat().st_size for file in files.values())) as progress:
            upload_folder(files, address, there, progress, claim.require)

    claim = Claim(address)
    claim.await_turn(say, is_known_dead=lambda writer: False)
    claim.take()
    try:
        yield upload
    finally:
        claim.release(leave_no_trace=True)
