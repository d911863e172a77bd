"""`minimind-ds serve`."""

from __future__ import annotations

import ipaddress
import os
import secrets
import shutil
import socket
from pathlib import Path

from pydantic import Field
from tyro.conf import Positional

from minimind_ds.cli.output import note, warn
from minimind_ds.config.settings import Settings
from minimind_ds.errors import InputError
from minimind_ds.files import default_cache_dir

SERVER, KEY_VARIABLE = "llama-server", "LLAMA_API_KEY"
MAX_CONTEXT = 32768  # for all requests together; the server allocates it at once
MAX_SLOTS = 4


class Flags(Settings):
    """Serve a model through llama.cpp, with an OpenAI-compatible API and a chat page."""

    model: Positional[str]
    """A run folder, checkpoint, model folder, hub name or upstream .pth."""
    port: int = Field(default=8080, ge=1, le=65535)
    host: str = "127.0.0.1"
    """0.0.0.0 lets other machines in, with the key in LLAMA_API_KEY or else a new one, which is printed."""
    tokenizer: str | None = None
    """For a .pth, which comes with none."""
    cache_dir: Path | None = None
    """Where the exported file is kept. Default: ~/.cache/minimind-ds."""


def _is_loopback(host: str, port: int) -> bool:
    """By listening there for a moment, which also shows that the port is free."""
    try:
        with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as trial:
            return ipaddress.ip_address(trial.getsockname()[0]).is_loopback
    except OSError as error:
        raise InputError(
            f"cannot listen on port {port} of {host}: {error.strerror}. Give another --port or --host."
        ) from None


def run(flags: Flags) -> int:
    """Become the server, so that signals and the exit status are its own."""
    program = shutil.which(SERVER)
    if program is None:
        raise InputError(
            f"serving needs llama.cpp's {SERVER} on the PATH. Install it with: conda install -c conda-forge llama.cpp"
        )
    is_loopback = _is_loopback(flags.host, flags.port)
    from minimind_ds.export.formats import cached_gguf
    from minimind_ds.generation.loaded_model import may_chat, open_with_tokenizer

    model, tokenizer = open_with_tokenizer(flags.model, flags.tokenizer, warn)
    file = cached_gguf(model, tokenizer, flags.cache_dir or default_cache_dir())
    if not may_chat(model, tokenizer):
        note("note: this model was not fine-tuned to chat; /v1/completions continues a text")
    note(f"serving {flags.model} at http://{flags.host}:{flags.port}, with the API under /v1")
    if not is_loopback and not os.environ.get(KEY_VARIABLE):
        # In the environment, since other users can read a command line.
        os.environ[KEY_VARIABLE] = secrets.token_urlsafe(24)
        print(f"other machines can reach it, so clients need this API key: {os.environ[KEY_VARIABLE]}", flush=True)
    context = min(MAX_CONTEXT, model.context_length)
    slots = min(MAX_SLOTS, MAX_CONTEXT // context)  # further requests wait for one
    options = {
        "--model": file,
        "--alias": Path(flags.model).absolute().name,
        "--host": flags.host,
        "--port": flags.port,
        "--ctx-size": slots * context,  # the slots divide it
        "--parallel": slots,
    }
    if tokenizer.chat_template == tokenizer.chatml(thinks_by_default=False):
        os.environ.setdefault("LLAMA_ARG_REASONING", "off")  # else the server turns the template's switch on
    os.execv(program, [program, "--jinja", *(str(word) for option in options.items() for word in option)])
