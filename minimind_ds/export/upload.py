"""Put a model's folder on the Hugging Face hub."""

from __future__ import annotations

import os
import re
from pathlib import Path
from urllib.parse import urlsplit

from minimind_ds.errors import InputError, RunError, first_line

OWN_HOSTS = ("huggingface.co", "localhost", "127.0.0.1", "::1")


def repository_of(address: str) -> str:
    """OWNER/NAME. What is known to fail is refused here, before any work."""
    from huggingface_hub import get_token

    if not (found := re.fullmatch(r"hf://(\w[\w.-]*/\w[\w.-]*)/?", address)):
        raise InputError(f"--out {address} is no model's address on the hub. Write hf://OWNER/NAME.")
    if urlsplit(os.environ.get("HF_ENDPOINT") or "https://huggingface.co").hostname not in OWN_HOSTS:
        raise InputError("HF_ENDPOINT names a mirror, which would get your token and your model. Unset it to upload.")
    if not get_token():
        raise InputError("uploading needs a token that may write. Run `hf auth login`, or set HF_TOKEN.")
    return found[1]


def upload(folder: Path, repository: str, is_public: bool) -> str:
    """Uploads the folder as one commit. Returns what to tell the user."""
    from huggingface_hub import HfApi

    api = HfApi()
    try:
        api.create_repo(repository, private=not is_public, exist_ok=True)
        is_private = api.model_info(repository).private
        if not is_private and not is_public:
            raise InputError(
                f"{repository} exists and is public. Pass --public to upload there, or choose another name."
            )
        api.upload_folder(repo_id=repository, folder_path=folder, commit_message="Upload the model")
    except InputError:
        raise
    except Exception as error:
        if getattr(getattr(error, "response", None), "status_code", 0) in (401, 403):
            raise InputError(
                f"your token may not write to {repository}. Check the owner's name, and HF_TOKEN."
            ) from None
        raise RunError(f"the upload to {repository} failed ({first_line(error)}). Run the command again.") from None
    return f"uploaded the model to {api.endpoint}/{repository}, which is {'private' if is_private else 'public'}"
