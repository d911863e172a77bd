"""Find a model's files: at a local path, in a bucket, or under a name on the Hugging Face hub."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from minimind_ds.buckets.address import Address
from minimind_ds.buckets.copies import fetch_folder
from minimind_ds.errors import InputError
from minimind_ds.files import try_lock
from minimind_ds.interrupts import ended_by_signals
from minimind_ds.paths import is_address

TOKENIZER_FILES = ["tokenizer*", "special_tokens_map.json", "chat_template.jinja"]
MODEL_FILES = [*TOKENIZER_FILES, "config.json", "model*.safetensors", "model.safetensors.index.json"]
MODEL_FILES += ["adapter_config.json", "adapter_model.safetensors"]


def is_hub_name(name: str | Path) -> bool:
    """Whether it reads as OWNER/MODEL, and is not on this disk. Beside other runs, it is a run that was mistyped."""
    path = Path(name).expanduser()
    looks_local = path.exists() or path.suffix in (".json", ".model", ".pth") or any(path.parent.glob("*/run.json"))
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(name))) and not looks_local


@contextmanager
def downloading(repository: str, kind: str) -> Iterator[None]:
    """In this block, a signal ends a download from Hugging Face at once.

    The client starts a stopped file over, under a new name, so what earlier tries left is removed first.
    """
    from huggingface_hub import constants

    if "huggingface.co" not in constants.ENDPOINT and "HF_HUB_DISABLE_XET" not in os.environ:
        constants.HF_HUB_DISABLE_XET = True  # else large files would pass the mirror by
    cache, folder = Path(constants.HF_HUB_CACHE), f"{kind}s--{repository.replace('/', '--')}"
    for part in (cache / folder).glob("blobs/*.*.incomplete"):
        with suppress(OSError, InputError):
            if lock := try_lock(cache / ".locks" / folder / f"{part.name.partition('.')[0]}.lock"):  # else it is in use
                part.unlink(missing_ok=True)
                lock.release()
    with ended_by_signals():
        yield


def locate(name: str | Path, patterns: list[str]) -> Path:
    """The local path. From the hub or a bucket, the files that match `patterns` are downloaded first."""
    if address := Address.of(name):
        return fetch_folder(address, patterns)
    path = Path(name).expanduser()
    if path.exists() and not is_address(name):
        return path
    if not is_hub_name(name):
        raise InputError(f"{name} does not exist. Give a path, or a hub name such as owner/model.")
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError

    try:
        with downloading(str(name), "model"):
            return Path(snapshot_download(str(name), allow_patterns=patterns))
    except GatedRepoError:
        raise InputError(
            f"{name} is a gated model. Accept its licence on its page on the hub, and set HF_TOKEN to a token of that "
            "account."
        ) from None
    except Exception as error:
        raise InputError(
            f"{name} does not exist here, and the hub did not supply it ({type(error).__name__}). "
            "Check the name, set HF_TOKEN if it is private, or set HF_ENDPOINT to a mirror."
        ) from None
