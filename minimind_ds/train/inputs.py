"""What a run starts from: the model's shape, the tokenizer and the documents."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from minimind_ds.config.recipe import DEFAULT_MAX_SEQ_LEN
from minimind_ds.config.settings import JobSettings
from minimind_ds.data.cache import Cache, prepared_store
from minimind_ds.data.documents import Documents, held_out_documents
from minimind_ds.data.sources import expand
from minimind_ds.data.tokenizer import Tokenizer, load_tokenizer
from minimind_ds.errors import InputError
from minimind_ds.files import file_digest, json_digest
from minimind_ds.model.folder import SavedModel, open_model
from minimind_ds.model.presets import DEFAULT_PRESET, ModelShape, named_shape, read_shape
from minimind_ds.train.checkpoint import Checkpoint


@dataclass(frozen=True)
class Origin:
    """Rank 0 works this out and sends it round, so only its disk needs the tokenizer and the first weights."""

    shape: ModelShape
    tokenizer: Tokenizer
    base: SavedModel | None
    base_digest: str | None


def tokenizer_of(model: SavedModel, given: str | None) -> Tokenizer:
    has_own = model.path.is_dir() and any(model.path.glob("tokenizer.*"))
    if not has_own and not given:
        raise InputError(f"{model.path} comes with no tokenizer. Pass the one it was trained with as --tokenizer.")
    tokenizer = load_tokenizer(given or model.path)
    if has_own and given and (own := load_tokenizer(model.path).fingerprint) != tokenizer.fingerprint:
        raise InputError(f"{model.path} was trained with tokenizer {own}, but {given} is {tokenizer.fingerprint}")
    if tokenizer.size > model.shape.vocab_size:
        raise InputError(f"the tokenizer has {tokenizer.size} tokens, but {model.path} has {model.shape.vocab_size}")
    return tokenizer


def find_origin(settings: JobSettings, cache: Cache, resumed: Checkpoint | None) -> Origin:
    # A resumed run has its own weights, so it may have moved to a machine without the first ones.
    if settings.init_from and (not resumed or Path(settings.init_from).expanduser().exists()):
        base = open_model(settings.init_from)
        if settings.model and named_shape(settings.model).holding(base.shape.vocab_size) != base.shape:
            raise InputError(f"--model {settings.model} is not the shape of {settings.init_from}. Leave --model out.")
        weights = [base.path] if base.path.is_file() else sorted(base.path.glob("model*.safetensors"))
        digest = json_digest([file_digest(file) for file in weights])[:16]
        return Origin(base.shape, tokenizer_of(base, settings.tokenizer), base, digest)
    if resumed and not settings.model:
        shape = read_shape(resumed.path / "config.json")
    else:
        shape = named_shape(settings.model or DEFAULT_PRESET)
    if settings.tokenizer:
        tokenizer = load_tokenizer(settings.tokenizer)
    elif resumed and not prepared_store(settings.data):
        tokenizer = load_tokenizer(resumed.path)
    else:
        tokenizer = cache.tokenizer_for(training_files(settings), shape.vocab_size)
    saved_digest = resumed.state.identity["initial weights"] if resumed else None
    return Origin(shape.holding(tokenizer.size), tokenizer, None, saved_digest)


@dataclass(frozen=True)
class Data:
    train: Documents
    valid: Documents | None
    held_out: int

    @property
    def valid_fingerprint(self) -> str:
        return self.valid.store.fingerprint if self.valid else ""

    def notes(self) -> list[str]:
        stores = {side.store.path: side.store for side in (self.train, self.valid) if side}
        notes = [note for store in stores.values() for note in store.manifest["notes"]]
        notes += filter(None, [self.train.truncation_note()])
        if self.valid and not self.held_out and self.valid_fingerprint == self.train.store.fingerprint:
            notes.append("--valid is the training data, so its figures are not held-out ones")
        return notes if self.valid else [*notes, "too little data to hold any out; pass --valid for held-out figures"]


def training_files(settings: JobSettings) -> list[str]:
    """`--data corpus/ --valid corpus/valid.jsonl` means the folder without that file."""
    if not settings.valid or prepared_store(settings.data) or prepared_store(settings.valid):
        return settings.data
    held_out, files = {file.resolve() for file in expand(settings.valid)}, expand(settings.data)
    others = [str(file) for file in files if file.resolve() not in held_out]
    return others if 0 < len(others) < len(files) else settings.data


def load_data(settings: JobSettings, cache: Cache, origin: Origin, saved_length: int | None) -> Data:
    store = cache.store_for(training_files(settings), origin.tokenizer)
    length = settings.max_seq_len or saved_length or min(DEFAULT_MAX_SEQ_LEN[store.kind], origin.shape.max_positions)
    if length > origin.shape.max_positions:
        raise InputError(f"--max-seq-len {length} is over the model's {origin.shape.max_positions} positions")
    if settings.valid:
        valid = Documents(cache.store_for(settings.valid, origin.tokenizer), length)
        valid.require_targets("--valid")
        data = Data(Documents(store, length), valid, 0)
    else:
        held_out = held_out_documents(store)
        valid = Documents(store, length, only=held_out)
        data = Data(Documents(store, length, without=held_out), valid if valid.targets else None, len(held_out))
    data.train.require_targets("--data")
    return data


def identity(origin: Origin, data: Data, seed: int) -> dict[str, Any]:
    """What a resume may not change."""
    return {
        "tokenizer": origin.tokenizer.fingerprint,
        "data": data.train.store.fingerprint,
        "documents held out of --data": data.held_out,
        **{f"model {key}": value for key, value in asdict(origin.shape).items()},
        "initial weights": origin.base_digest,
        "seed": seed,
        "max_seq_len": data.train.max_seq_len,
    }
