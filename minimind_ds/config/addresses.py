"""Which flags may name something on another machine."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from minimind_ds.buckets.address import Address
from minimind_ds.errors import InputError
from minimind_ds.paths import is_address

# The flags of all commands that name data, a model or a run. All but --choices may be in a bucket.
INPUTS = (
    *("data", "valid", "paths", "against", "choices"),
    *("model", "init_from", "teacher", "reference", "tokenizer", "runs", "branch_from"),
)
OTHER_PATHS = ("deepspeed_config", "files", "reward", "tools", "model_code")
# By the flag. Data sets are read from two hubs, and a model may be a server.
OTHER_SCHEMES = {
    **dict.fromkeys(("data", "valid", "paths"), ("hf", "ms")),
    "model": ("http", "https"),
    "against": ("hf", "ms", "http", "https"),
}


def check_address(field: str, flag: str, value: Any, writes_to_buckets: bool) -> None:
    """Refuses an address where a path is needed. It would become a folder called s3: on a disk that may vanish."""
    is_a_path = isinstance(value, Path) or (isinstance(value, str) and field in (*INPUTS, *OTHER_PATHS))
    if not is_a_path or not is_address(value):
        return
    takes_buckets = field in {*INPUTS, "settings"} - {"choices"} or (field == "out" and writes_to_buckets)
    if Address.of(value) and takes_buckets:
        return
    scheme, _, rest = str(value).partition(":")
    if isinstance(value, str) and scheme.lower() in OTHER_SCHEMES.get(field, ()) and rest.startswith("//"):
        return
    taken = "a path on this machine or in a bucket (s3://, gs://, hf://buckets/)" if takes_buckets else "a local path"
    raise InputError(f"{flag} {scheme}://{rest.lstrip('/')} is an address, and only {taken} is taken here.")
