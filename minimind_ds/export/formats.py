"""Write a model as a Hugging Face folder, an upstream .pth or a GGUF file."""

from __future__ import annotations

import shlex
from dataclasses import replace
from pathlib import Path

import torch

from minimind_ds.data.tokenize.chat import stop_ids_of
from minimind_ds.data.tokenize.tokenizer import Tokenizer
from minimind_ds.errors import InputError, first_line
from minimind_ds.files import atomic_file, atomic_folder
from minimind_ds.model.folder import EMBEDDING, HEAD, LINEAGE, SavedModel, write_checksums, write_model_folder
from minimind_ds.model.layers import Weights
from minimind_ds.model.presets import PRESETS, ModelShape

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
# The first of each is the default.
FORMAT_DTYPES = {"hf": ("f32", "f16", "bf16"), "pth": ("f16", "f32", "bf16"), "gguf": ("f16", "q8_0", "f32")}
UPSTREAM_GENERATION = {"26m": "MiniMind2", "104m": "MiniMind2", "64m": "minimind-3"}


def export(model: SavedModel, tokenizer: Tokenizer, kind: str, dtype: str | None, out: Path) -> list[str]:
    """Returns what the user should know of the result."""
    dtype = dtype or FORMAT_DTYPES[kind][0]
    if dtype not in FORMAT_DTYPES[kind]:
        raise InputError(f"--format {kind} takes --dtype {' or '.join(FORMAT_DTYPES[kind])}, not {dtype}")
    if out.exists() and not (kind == "hf" and out.is_dir() and not any(out.iterdir())):
        raise InputError(f"{out} exists. Remove it, or choose another --out.")
    weights = model.weights()
    try:
        return _write(model, weights, tokenizer, kind, dtype, out)
    except (OSError, RuntimeError) as error:
        # numpy and torch report a full disk only as counts of bytes.
        cause = getattr(error, "strerror", None) or f"the disk may be full ({first_line(error)})"
        raise InputError(f"cannot write {out}: {cause}. Make room, or choose another --out.") from None


def _write(model: SavedModel, weights: Weights, tokenizer: Tokenizer, kind: str, dtype: str, out: Path) -> list[str]:
    if kind == "gguf":
        from minimind_ds.export.gguf_file import modelfile, write_gguf

        recipe, text = out.with_suffix(".Modelfile"), modelfile(out.name, model, tokenizer)
        write_gguf(out, model, weights, tokenizer, dtype)
        if not recipe.exists():  # else the user may have edited it
            recipe.write_text(text, encoding="utf-8")
        return [f"wrote {out} for llama.cpp", f"for ollama: ollama create NAME -f {shlex.quote(str(recipe))}"]
    weights = {name: tensor.to(DTYPES[dtype]) for name, tensor in weights.items()}
    if kind == "pth":
        return _write_upstream(out, model.shape, weights, tokenizer)
    with atomic_folder(out) as folder:
        trained = {key: value for key, value in model.trained.items() if key not in LINEAGE}
        stop_ids = stop_ids_of(tokenizer, model.may_chat)
        write_model_folder(folder, model.shape, weights, tokenizer, stop_ids, trained)
        write_checksums(folder)
    return [f"wrote {out} for transformers, in {dtype}"]


def _write_upstream(out: Path, shape: ModelShape, weights: Weights, tokenizer: Tokenizer) -> list[str]:
    with atomic_file(out) as partial, partial.open("wb") as file:
        torch.save({HEAD: weights[EMBEDDING]} | weights, file)
    comparable = replace(shape, max_positions=PRESETS["26m"].max_positions)
    generation = next((name for preset, name in UPSTREAM_GENERATION.items() if PRESETS[preset] == comparable), None)
    loader = "no upstream release has this shape, so set MiniMindConfig by hand"
    if generation:
        loader = (
            f"upstream's {generation} code loads it, with hidden size {shape.hidden_size} and {shape.layers} layers"
        )
    return [
        f"wrote {out}: {loader}",
        f"it is right only with the tokenizer it was trained with ({tokenizer.fingerprint})",
    ]
