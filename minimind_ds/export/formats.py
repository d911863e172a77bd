"""Write a model as a Hugging Face folder, an upstream .pth or a GGUF file."""

from __future__ import annotations

import itertools
import shlex
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from minimind_ds import __version__
from minimind_ds.data.tokenize.chat import stop_ids_of
from minimind_ds.data.tokenize.tokenizer import Tokenizer
from minimind_ds.errors import InputError, first_line
from minimind_ds.export.model_card import CARD, model_card
from minimind_ds.files import (
    atomic_file,
    atomic_folder,
    cache_entry,
    evict_older_versions,
    file_digest,
    json_digest,
    locked,
)
from minimind_ds.generation.loaded_model import may_chat
from minimind_ds.model.folder import LINEAGE, SavedModel, write_checksums, write_model_folder
from minimind_ds.model.layers import EMBEDDING, HEAD, Weights
from minimind_ds.model.presets import PRESETS
from minimind_ds.model.shape import ModelShape, RopeScaling
from minimind_ds.privacy import only_for_the_owner

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
# The first of each is the default.
FORMAT_DTYPES = {"hf": ("f32", "f16", "bf16"), "pth": ("f16", "f32", "bf16"), "gguf": ("f16", "q8_0", "f32")}
SIGNATURE = "# minimind-ds replaces this file unless it is edited: "
UPSTREAM_GENERATION = {
    **dict.fromkeys(("26m", "104m", "145m-moe"), "MiniMind2"),
    **dict.fromkeys(("64m", "198m-moe"), "minimind-3"),
}


def with_longer_context(model: SavedModel, positions: int) -> SavedModel:
    """By YaRN with no training, and as upstream does it: attention is not sharpened."""
    trained = model.context_length
    if model.shape.rope_scaling:
        raise InputError(f"{model.path} has {model.shape.rope_scaling.rope_type} RoPE scaling already")
    if positions <= trained:
        raise InputError(f"--yarn-context {positions:,} is no more than the {trained:,} positions that the model has")
    scaling = RopeScaling("yarn", positions / trained, original_max_position_embeddings=trained)
    return replace(model, shape=replace(model.shape, rope_scaling=scaling, max_positions=positions))


def export(
    model: SavedModel, tokenizer: Tokenizer, kind: str, dtype: str | None, out: Path, name: str = ""
) -> list[str]:
    """Returns what the user should know of the result. `name` is the one that a folder will have on the hub."""
    _require_unchanged(model)
    dtype = dtype or FORMAT_DTYPES[kind][0]
    if dtype not in FORMAT_DTYPES[kind]:
        raise InputError(f"--format {kind} takes --dtype {' or '.join(FORMAT_DTYPES[kind])}, not {dtype}")
    if kind == "pth" and model.shape.rope_scaling:
        raise InputError("a .pth cannot hold RoPE scaling; export hf or gguf")
    weights = model.weights()
    try:
        if not out.exists() or (kind == "hf" and out.is_dir() and not any(out.iterdir())):
            return _write(model, weights, tokenizer, kind, dtype, out, name) + _for_ollama(model, tokenizer, kind, out)
        # An export always has the same bytes, so a second one shows whether the work is done already.
        with TemporaryDirectory(prefix=".", dir=out.parent) as scratch:
            again = Path(scratch, out.resolve().name)
            _write(model, weights, tokenizer, kind, dtype, again)
            if not _has_files_of(out, again):
                raise InputError(f"{out} exists, and is not this export. Remove it, or choose another --out.")
        return [f"{out} holds this export already", *_for_ollama(model, tokenizer, kind, out)]
    except (OSError, RuntimeError) as error:
        # numpy and torch report a full disk only as counts of bytes.
        cause = getattr(error, "strerror", None) or f"the disk may be full ({first_line(error)})"
        raise InputError(f"cannot write {out}: {cause}. Make room, or choose another --out.") from None


def _require_unchanged(model: SavedModel) -> None:
    if model.shape.code:
        raise InputError(
            f"{model.path} was changed by --model-code, so transformers and llama.cpp cannot compute it. "
            "`eval --data`, `generate` and `train` can, with that flag."
        )


def _for_ollama(model: SavedModel, tokenizer: Tokenizer, kind: str, out: Path) -> list[str]:
    """Write a GGUF's Modelfile. Its last line is a checksum, so that one which was edited can be told, and kept."""
    if kind != "gguf":
        return []
    from minimind_ds.export.gguf_file import modelfile

    def signed(text: str) -> bytes:
        return f"{text}{SIGNATURE}{json_digest(text)[:16]}\n".encode()

    def may_replace(path: Path) -> bool:
        there = path.read_bytes() if path.exists() else signed(text)
        return there in (text.encode(), signed(there.decode(errors="replace").rpartition(SIGNATURE)[0]))

    text, usual = modelfile(out.name, model, tokenizer), out.with_suffix(".Modelfile")
    others = (out.with_suffix(f".{number}.Modelfile") for number in itertools.count(2))
    path = next(filter(may_replace, itertools.chain([usual], others)))
    if not path.exists() or path.read_bytes() != signed(text):
        with atomic_file(path) as partial:
            partial.write_bytes(signed(text))
    kept = (
        [f"{usual} was edited, or is of another export. It is kept, but may not suit this model"]
        if path != usual
        else []
    )
    return [*kept, f"for ollama: ollama create NAME -f {shlex.quote(str(path))}"]


def _has_files_of(out: Path, export: Path) -> bool:
    pairs = [(out / file.name, file) for file in export.iterdir()] if export.is_dir() else [(out, export)]
    # People edit a model card.
    return all(new.name == CARD or (old.is_file() and file_digest(old) == file_digest(new)) for old, new in pairs)


def cached_gguf(model: SavedModel, tokenizer: Tokenizer, cache_dir: Path) -> Path:
    """The model in f16, exported once."""
    _require_unchanged(model)
    content = [
        model.digest(),
        model.shape.to_dict(),
        may_chat(model, tokenizer),
        tokenizer.fingerprint,
        tokenizer.chat_template,
    ]
    # All checkpoints of a run are versions of one model.
    folder = model.path.resolve()
    origin = (
        folder.parents[1]
        if folder.parent.name == "checkpoints"
        else folder.parent
        if folder.name == "model"
        else folder
    )
    version = [__version__, tokenizer.bos_id, tokenizer.adds_bos, *content]
    path = cache_entry(cache_dir / "served", str(origin), version, "f16", ".gguf")
    with only_for_the_owner(path.parent), locked(path):
        if not path.is_file():
            _write(model, model.weights(), tokenizer, "gguf", "f16", path)
            evict_older_versions(path)
    return path


def _write(
    model: SavedModel, weights: Weights, tokenizer: Tokenizer, kind: str, dtype: str, out: Path, name: str = ""
) -> list[str]:
    if kind == "gguf":
        from minimind_ds.export.gguf_file import write_gguf

        write_gguf(out, model, weights, tokenizer, dtype)
        return [f"wrote {out} for llama.cpp"]
    weights = {key: tensor.to(DTYPES[dtype]) for key, tensor in weights.items()}
    if kind == "pth":
        return _write_upstream(out, model.shape, weights, tokenizer)
    with atomic_folder(out) as folder:
        trained = {key: value for key, value in model.trained.items() if key not in LINEAGE}
        with_template = bool(model.trained_on) or may_chat(model, tokenizer)  # else ours would pass for its own
        stop_ids = stop_ids_of(tokenizer, may_chat(model, tokenizer))
        write_model_folder(folder, model.shape, weights, tokenizer, stop_ids, trained, with_template)
        write_checksums(folder)
        card = model_card(model, may_chat(model, tokenizer), name or "THIS_FOLDER")
        (folder / CARD).write_text(card, encoding="utf-8")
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
        loader += ", and use_moe" if shape.experts else ""
    return [
        f"wrote {out}: {loader}",
        f"it is right only with the tokenizer it was trained with ({tokenizer.fingerprint})",
    ]
