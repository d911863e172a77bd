"""A local path, or a model's name on the Hugging Face hub."""

from __future__ import annotations

import re
from pathlib import Path

from minimind_ds.errors import InputError
from minimind_ds.interrupts import ended_by_signals

TOKENIZER_FILES = ["tokenizer*", "special_tokens_map.json", "chat_template.jinja"]
MODEL_FILES = [*TOKENIZER_FILES, "config.json", "model*.safetensors", "model.safetensors.index.json"]
MODEL_FILES += ["adapter_config.json", "adapter_model.safetensors"]


def locate(name: str | Path, patterns: list[str]) -> Path:
    """The local path. From the hub, the files that match `patterns` are downloaded first."""
    path = Path(name).expanduser()
    if path.exists():
        return path
    looks_local = path.parent.is_dir() or path.suffix in (".json", ".model", ".pth")
    if looks_local or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(name)):
        raise InputError(f"{name} does not exist. Give a path, or a hub name such as owner/model.")
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError

    try:
        with ended_by_signals():  # a download that is cut off goes on at the next call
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
