"""`minimind-ds export`."""

from __future__ import annotations

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from pydantic import PositiveInt
from tyro.conf import Positional

from minimind_ds.cli.output import warn
from minimind_ds.config.settings import Settings
from minimind_ds.errors import InputError


class Flags(Settings):
    """Write a model for transformers, for upstream MiniMind, or for llama.cpp and ollama."""

    model: Positional[str]
    """A run folder, checkpoint, model folder, hub name or upstream .pth."""
    out: str
    """The folder or file to write, which is never overwritten; or hf://OWNER/NAME, to upload the folder."""
    public: bool = False
    """Let everybody see the upload. Default: it is private."""
    format: Literal["hf", "pth", "gguf"] | None = None
    """Default: by the ending of --out."""
    dtype: Literal["f32", "f16", "bf16", "q8_0"] | None = None
    """Default: f32 for hf, f16 for the others. q8_0 is for gguf."""
    yarn_context: PositiveInt | None = None
    """Extend the context to this many positions by YaRN, such as 32768."""
    tokenizer: str | None = None
    """For a .pth, which comes with none."""


def run(flags: Flags) -> int:
    """Do the command, and return its exit status."""
    from minimind_ds.export.formats import export, with_longer_context
    from minimind_ds.export.upload import repository_of, upload
    from minimind_ds.generation.loaded_model import open_with_tokenizer

    repository = repository_of(flags.out) if "://" in flags.out else ""
    if repository and flags.format not in (None, "hf"):
        raise InputError("only the transformers folder is uploaded, so leave --format out")
    if flags.public and not repository:
        raise InputError("--public has no effect without --out hf://OWNER/NAME")
    ending = "" if repository else Path(flags.out).suffix.lower()[1:]
    if not flags.format and ending.isalpha() and ending not in ("gguf", "pth"):
        raise InputError(
            f"--out {flags.out} ends in neither .gguf nor .pth. For a folder of that name, pass --format hf."
        )
    model, tokenizer = open_with_tokenizer(flags.model, flags.tokenizer, warn)
    kind = flags.format or (ending if ending.isalpha() else "hf")
    if flags.yarn_context:
        model = with_longer_context(model, flags.yarn_context)
    if repository:
        with TemporaryDirectory() as scratch:
            export(model, tokenizer, kind, flags.dtype, Path(scratch, "model"), repository)
            print(upload(Path(scratch, "model"), repository, flags.public))
    else:
        print("\n".join(export(model, tokenizer, kind, flags.dtype, Path(flags.out).expanduser())))
    return 0
