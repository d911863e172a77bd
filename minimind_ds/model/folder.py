"""Models on disk: Hugging Face and PEFT folders (ours included), run folders, checkpoints and upstream .pth files."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from minimind_ds import hub
from minimind_ds.buckets import copies
from minimind_ds.config.kinds import KINDS, DataKind
from minimind_ds.config.lora import Lora
from minimind_ds.config.settings import templates_among
from minimind_ds.errors import InputError
from minimind_ds.files import file_digest, json_digest, read_json, require_format, write_json
from minimind_ds.model import code
from minimind_ds.model.adapters import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    PREFIX,
    only_trained,
    peft_config,
    read_scale,
    with_adapters_of,
)
from minimind_ds.model.hf_config import from_disk, read_shape, to_config, to_disk
from minimind_ds.model.layers import EMBEDDING, HEAD, Weights
from minimind_ds.model.shape import ModelShape
from minimind_ds.model.transformer import tensor_shapes
from minimind_ds.model.upstream_file import assumptions, infer_shape, read_pth

FORMAT_VERSION = 1
WEIGHTS, CHECKSUMS = "model.safetensors", "checksums.json"
CHECKPOINT_STATE, OPTIMIZER = "state.json", "optimizer.safetensors"
BEST, BASE = "best", "base"  # in a run folder
START = "checkpoints/start"  # a copy of the run's first model, while that is its best and it keeps no base
UPSTREAM_CONTEXT = 2048  # what upstream takes its models to be trained on
ADAPTER_NOTES = "minimind_ds.json"  # what config.json has under OUR_KEY; PEFT warns of keys that it does not know
OUR_KEY = "minimind_ds"
TEMPLATES = "templates"  # under it: the flags by which the model's data was made from records
LABELS, CALIBRATION = "labels", "calibration"  # under it: for a model of a table of labels
STAGES = "stages"  # under it: the runs that made the model, each with its length and its scores
# Under it: what is true of these very files, and of no export.
LINEAGE = ("copy_of", "copied_from", "copy_changes", "merged", "base_digest")


@dataclass(frozen=True)
class SavedModel:
    """A model on disk, whose weights are read only when asked for."""

    path: Path  # a model folder, or a .pth file
    shape: ModelShape
    # For our own models: their context, and the row length and the kind of data that they were last trained on.
    trained: dict[str, Any]
    base: SavedModel | None = None  # if `path` is a PEFT folder
    caveat: str | None = None  # what its user should know: that its run has not finished, or what is assumed
    checked_digests: dict[str, str] = field(default_factory=dict)  # by file name, so that none is hashed twice

    @property
    def tokenizer_folder(self) -> Path | None:
        """None if it comes with no tokenizer."""
        if self.path.is_dir() and any(self.path.glob("tokenizer.*")):
            return self.path
        return self.base.tokenizer_folder if self.base else None

    def digest(self) -> str:
        """Returns a hash of the files that hold its weights."""
        if self.base:
            return json_digest([self.base.digest(), file_digest(self.path / ADAPTER_WEIGHTS), read_scale(self.path)])[
                :16
            ]
        files = [self.path] if self.path.is_file() else sorted(self.path.glob("model*.safetensors"))
        return json_digest([self.checked_digests.get(file.name) or file_digest(file) for file in files])[:16]

    @property
    def trained_on(self) -> DataKind | None:
        """Returns None for other people's models."""
        return KINDS.get(self.trained.get("kind", ""))

    def may_chat(self, has_template: bool) -> bool:
        """Of another's model we know only whether its tokenizer has a chat template. A .pth does not even tell that."""
        return self.trained_on.uses_chat_template if self.trained_on else has_template or self.path.is_file()

    @property
    def context_length(self) -> int:
        """The positions that it was trained on, or extended to."""
        if self.shape.rope_scaling:
            return self.shape.max_positions
        return int(
            self.trained.get("max_seq_len", UPSTREAM_CONTEXT if self.path.is_file() else self.shape.max_positions)
        )

    @property
    def row_length(self) -> int | None:
        """That of the run which made it. None for other people's models."""
        return self.trained.get("row_length", self.trained.get("max_seq_len"))

    def length_warning(self, positions: int) -> str | None:
        """If that is more than it has seen."""
        if positions <= self.context_length:
            return None
        return f"{positions:,} positions are past the {self.context_length:,} that the model was trained on"

    def require_code(self) -> None:
        """Refuses a changed model whose file the command has not named."""
        if self.shape.code:
            code.file_of(self.shape.code, (self.base or self).path)

    def weights(self) -> Weights:
        """Returns them in fp32, checked against the shape. Adapters are merged in."""
        if self.base:
            return with_adapters_of(self.path, self.base.weights())
        self.require_code()
        weights = read_pth(self.path) if self.path.is_file() else from_disk(_read_safetensors(self.path), self.shape)
        if self.shape.tied_embeddings and HEAD in weights and EMBEDDING in weights and not self.shape.code:
            if not torch.equal(weights[HEAD], weights[EMBEDDING]):
                raise InputError(f"{self.path}: the config ties the embeddings, but {HEAD} differs from them")
            del weights[HEAD]
        expected = tensor_shapes(self.shape)
        problems = [f"{name} is missing" for name in expected if name not in weights]
        problems += [
            f"{name} is {list(tensor.shape)}, not {list(expected[name])}" if name in expected else f"{name} is unknown"
            for name, tensor in weights.items()
            if tensor.shape != expected.get(name)
        ]
        if problems:
            raise InputError(f"{self.path} does not fit its {self.shape.architecture} shape: {'; '.join(problems[:4])}")
        return {name: weights[name].float() for name in expected}


def numbered_checkpoints(run: Path) -> list[Path]:
    """The newest comes first."""
    found = [path for path in (run / "checkpoints").glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=lambda path: -int(path.name.removeprefix("step-")))


def resolve_best(name: str | Path) -> str | Path:
    """RUN/best as its checkpoint, and any other name as it is. The link may be lost when a run is copied."""
    run = Path(name).expanduser().parent
    if Path(name).name != BEST or not (checkpoints := numbered_checkpoints(run)):
        return name
    step = read_json(checkpoints[0] / CHECKPOINT_STATE).get("state", {}).get("best_step")
    if step is None:
        raise InputError(
            f"the run in {run} has no validation loss yet, and so no best step. Name {run} for its newest."
        )
    return folder_of_step(run, step)


def folder_of_step(run: Path, step: int) -> Path:
    """A step's checkpoint or, for step 0, the run's copy of the model that it began with."""
    if step:
        return run / "checkpoints" / f"step-{step}"
    return run / BASE if kept_base(run / BASE) else run / START


def open_model(name: str | Path, as_base: bool = False) -> SavedModel:
    """A run folder stands for its final model or, while it is unfinished, for its newest checkpoint."""
    address = copies.address_of(name)
    if address is None:
        return _open(hub.locate(resolve_best(name), hub.MODEL_FILES), as_base)
    # Of a run only the outline is fetched here. The folder that it stands for comes back to this function.
    try:
        path = copies.fetch_folder(address, [*hub.MODEL_FILES, CHECKSUMS, ADAPTER_NOTES])
        model = open_model(best, as_base) if (best := resolve_best(path)) != path else _open(path, as_base)
    except InputError as error:
        raise InputError(copies.shown(str(error))) from None
    return replace(model, caveat=model.caveat and copies.shown(model.caveat))


def _open(path: Path, as_base: bool) -> SavedModel:
    if path.is_file() and path.suffix in (".pth", ".pt"):
        shape = infer_shape(read_pth(path), path)
        return SavedModel(path, shape, {}, caveat=assumptions(shape, path))
    if (path / "run.json").is_file() or numbered_checkpoints(path):
        return _open_run(path, as_base)
    if (path / ADAPTER_CONFIG).is_file() and not (path / WEIGHTS).is_file() and not as_base:
        return _open_adapter(path)
    if not (path / "config.json").is_file():
        raise InputError(f"{path} is not a model: expected a run folder, a folder with config.json, or a .pth file")
    digests = _require_whole(path)
    trained = read_json(path / "config.json").get(OUR_KEY, {})
    if trained:
        require_format(trained, FORMAT_VERSION, path / "config.json")
    return SavedModel(path, read_shape(path / "config.json"), trained, checked_digests=digests)


def _open_run(run: Path, as_base: bool) -> SavedModel:
    info = {}
    with suppress(InputError):  # the checkpoints do not need run.json
        info = read_json(run / "run.json")
    finished = info.get("status") == "finished"
    final = [run / "model"] if (run / "model").is_dir() else []
    candidates = [*final, *numbered_checkpoints(run)] if finished else [*numbered_checkpoints(run), *final]
    if not candidates:
        raise InputError(f"the run in {run} has saved no model or checkpoint yet")
    if info.get("status") == "failed" and not info.get("sound_weights"):
        sound = [f"{path}, or " for path in (*final, run / BEST) if path.is_dir()]
        raise InputError(
            f"the run in {run} has failed, so its weights may be untrained or ruined. Resume it, or name the weights "
            f"that you want: {''.join(sound)}one of those in {run / 'checkpoints'}."
        )
    caveat = None
    if not finished:
        caveat = f"the run in {run} has not finished, so this takes {candidates[0]}"
    elif info.get("worse"):
        caveat = f"the run in {run} made its model worse. Its best is {run / BEST}"
    model = open_model(candidates[0], as_base)
    templates = templates_among(info.get("settings", {}))
    return replace(model, caveat=caveat, trained=model.trained | ({TEMPLATES: templates} if templates else {}))


def kept_base(path: Path) -> Path | None:
    """The `base` folder of the run that a model or a checkpoint lies in, if there is one."""
    run = path.resolve().parent
    run = run.parent if run.name == "checkpoints" else run
    with suppress(InputError):  # a user's own model may be called base too
        if "copy_of" in read_json(run / BASE / "config.json").get(OUR_KEY, {}):
            return run / BASE
    return None


def _open_adapter(folder: Path) -> SavedModel:
    """Its base is its run's own copy, or else the one that it names."""
    _require_whole(folder)
    read_scale(folder)
    trained = read_json(folder / ADAPTER_NOTES) if (folder / ADAPTER_NOTES).is_file() else {}
    if trained:
        require_format(trained, FORMAT_VERSION, folder / ADAPTER_NOTES)
    name = (trained and kept_base(folder)) or read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
    remedy = f"Set base_model_name_or_path in {folder / ADAPTER_CONFIG}."
    try:
        base = open_model(str(name or "its base"), as_base=True)
    except InputError as error:
        raise InputError(f"cannot open the base model of {folder}: {error} {remedy}") from None
    if trained and trained.get("base_digest") != (base.trained.get("copy_of") or base.digest()):
        raise InputError(f"{base.path} is not the model that {folder} was trained on. {remedy}")
    return SavedModel(folder, base.shape, trained or base.trained, base)


def _require_whole(folder: Path) -> dict[str, str]:
    """Hold our own models' files against the checksums that were saved with them, and return those of the weights."""
    # From a bucket, a checkpoint is fetched without its optimizer.
    if (folder / CHECKPOINT_STATE).is_file() and ((folder / OPTIMIZER).is_file() or copies.address_of(folder)):
        digests = read_json(folder / CHECKPOINT_STATE).get("files", {})
        remedy = f"Name an earlier checkpoint in {folder.parent}, or restore this one."
    elif (folder / CHECKSUMS).is_file():
        digests = read_json(folder / CHECKSUMS).get("sha256", {})
        remedy = f"Restore it, or name a checkpoint. If you changed it on purpose, delete {folder / CHECKSUMS}."
    else:
        return {}
    for name in (WEIGHTS, ADAPTER_WEIGHTS, "config.json", "tokenizer.json"):
        if name in digests and (not (folder / name).is_file() or file_digest(folder / name) != digests[name]):
            raise InputError(f"{folder / name} is damaged: it is missing or fails its checksum. {remedy}")
    return {name: digests[name] for name in digests if name == WEIGHTS}


def write_checksums(folder: Path) -> None:
    """For a model folder that is no checkpoint. Only the weights: people edit the other files."""
    names = [name for name in (WEIGHTS, ADAPTER_WEIGHTS) if (folder / name).is_file()]
    write_json(folder / CHECKSUMS, {"sha256": {name: file_digest(folder / name) for name in names}})


def save_tensors(tensors: Weights, path: Path) -> None:
    """Saves them as safetensors. A failure is an OSError."""
    try:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves the file readable by its owner alone


class FolderTokenizer(Protocol):
    """What a model folder needs of a tokenizer."""

    @property
    def bos_id(self) -> int: ...
    def save(self, folder: Path, *, with_template: bool = True) -> None: ...


def write_model_folder(
    folder: Path,
    shape: ModelShape,
    weights: Weights,
    tokenizer: FolderTokenizer,
    stop_ids: list[int],
    trained: dict[str, Any],
    with_template: bool = True,
) -> None:
    """Write all that transformers needs. Checkpoints, a run's final model and exports are all made here."""
    tokens = {"bos_token_id": tokenizer.bos_id, "eos_token_id": stop_ids[0] if len(stop_ids) == 1 else stop_ids}
    dtype = str(next(iter(weights.values())).dtype).removeprefix("torch.")
    ours = {**trained, "format_version": FORMAT_VERSION}
    write_json(folder / "config.json", {**to_config(shape), **tokens, "torch_dtype": dtype, OUR_KEY: ours})
    write_json(folder / "generation_config.json", tokens)
    save_tensors(to_disk(weights, shape), folder / WEIGHTS)
    tokenizer.save(folder, with_template=with_template)
    if shape.code:
        (folder / code.COPY).write_text(code.file_of(shape.code).text, encoding="utf-8")


def write_adapter_folder(
    folder: Path, lora: Lora, weights: Weights, tokenizer: FolderTokenizer, base: str, trained: dict[str, Any]
) -> None:
    """Write all that PEFT needs, for the adapters among `weights`. `base` is the name that it will look for."""
    write_json(folder / ADAPTER_CONFIG, peft_config(lora, base))
    write_json(folder / ADAPTER_NOTES, {**trained, "format_version": FORMAT_VERSION})
    save_tensors(
        {PREFIX + name: tensor for name, tensor in only_trained(weights, lora).items()}, folder / ADAPTER_WEIGHTS
    )
    tokenizer.save(folder)


def _read_safetensors(folder: Path) -> Weights:
    files = [folder / WEIGHTS] if (folder / WEIGHTS).is_file() else sorted(folder.glob("model-*.safetensors"))
    if not files:
        raise InputError(f"{folder} holds no {WEIGHTS}. Save the model again with safetensors.")
    try:
        return {name: tensor for file in files for name, tensor in load_file(file).items() if "inv_freq" not in name}
    except SafetensorError as error:
        raise InputError(f"the weights in {folder} are damaged or cut off ({error})") from None
