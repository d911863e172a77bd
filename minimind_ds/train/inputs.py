"""What a run starts from: the model's shape, its first weights, the tokenizer and the examples."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from minimind_ds.config.kinds import KINDS
from minimind_ds.config.settings import JobSettings
from minimind_ds.data.read.sources import expand
from minimind_ds.data.sample.examples import Examples, require_targets, stored_examples
from minimind_ds.data.sample.held_out import held_out_documents
from minimind_ds.data.sample.sampler import BY_PIECE, Sampler
from minimind_ds.data.store.cache import Cache, prepared_store_path
from minimind_ds.data.tokenize.tokenizer import Tokenizer, load_tokenizer
from minimind_ds.errors import InputError, RunError
from minimind_ds.files import file_digest, json_digest
from minimind_ds.inference.loaded_model import tokenizer_of
from minimind_ds.model.folder import SavedModel, open_model
from minimind_ds.model.layers import Weights
from minimind_ds.model.presets import DEFAULT_PRESET, ModelShape, named_shape, read_shape
from minimind_ds.model.transformer import initial_weights
from minimind_ds.train.checkpoint.folders import Checkpoint
from minimind_ds.train.checkpoint.identity import RunIdentity


@dataclass(frozen=True)
class StartingModel:
    """Rank 0 works this out and sends it round, so only its disk needs the tokenizer and the first weights."""

    shape: ModelShape
    tokenizer: Tokenizer
    base: SavedModel | None  # the model of --init-from
    base_digest: str | None

    def weights(self, seed: int) -> Weights:
        """The weights before step 1."""
        if self.base:
            return self.base.weights()
        if self.base_digest:
            raise RunError("the run must go back to the model of --init-from, which is gone. Restore it, and name it.")
        return initial_weights(self.shape, seed)


def find_starting_model(
    settings: JobSettings,
    cache: Cache,
    resumed: Checkpoint | None,
    check_shape: Callable[[ModelShape], None] = lambda shape: None,
) -> StartingModel:
    """From --init-from, or from --model and a tokenizer that is given, saved or trained.

    `check_shape` is called before any slow work.
    """
    # A resumed run has its own weights, so it may have moved to a machine without the first ones.
    if settings.init_from and (not resumed or Path(settings.init_from).expanduser().exists()):
        base = open_model(settings.init_from)
        check_shape(base.shape)
        if settings.model and named_shape(settings.model).with_vocabulary(base.shape.vocab_size) != base.shape:
            raise InputError(f"--model {settings.model} is not the shape of {settings.init_from}. Leave --model out.")
        weights = [base.path] if base.path.is_file() else sorted(base.path.glob("model*.safetensors"))
        digest = json_digest([file_digest(file) for file in weights])[:16]
        return StartingModel(base.shape, tokenizer_of(base, settings.tokenizer), base, digest)
    if resumed and not settings.model:
        shape = read_shape(resumed.path / "config.json")
    else:
        shape = named_shape(settings.model or DEFAULT_PRESET)
    check_shape(shape)
    if settings.tokenizer:
        tokenizer = load_tokenizer(settings.tokenizer)
    elif resumed and not prepared_store_path(settings.data):
        tokenizer = load_tokenizer(resumed.path)
    else:
        tokenizer = cache.tokenizer_for(training_files(settings, cache), shape.vocab_size)
    saved_digest = resumed.state.identity.initial_weights if resumed else None
    return StartingModel(shape.with_vocabulary(tokenizer.size), tokenizer, None, saved_digest)


@dataclass(frozen=True)
class Data:
    """A run's examples."""

    train: Examples
    valid: Examples | None
    held_out: int  # how many documents of --data went to `valid`
    notes: list[str]  # warnings
    remarks: list[str]  # what else is not trained on
    not_trained: dict[str, Any]  # the whole account of --data

    @property
    def valid_fingerprint(self) -> str:
        """Empty if nothing is held out."""
        return self.valid.fingerprint if self.valid else ""


def training_files(settings: JobSettings, cache: Cache) -> list[str]:
    """`--data corpus/ --valid corpus/valid.jsonl` means the folder without that file."""
    if not settings.valid or prepared_store_path(settings.data) or prepared_store_path(settings.valid):
        return settings.data
    is_first_reader = cache.reader_version == 1
    held_out = {file.resolve() for file in expand(settings.valid, is_first_reader).files}
    files = expand(settings.data, is_first_reader).files
    others = [str(file) for file in files if file.resolve() not in held_out]
    return others if 0 < len(others) < len(files) else settings.data


def load_data(settings: JobSettings, cache: Cache, start: StartingModel, saved: RunIdentity | None) -> Data:
    """Tokenise --data and --valid, unless the cache has them. Without --valid, hold a little of --data out."""
    store = cache.store_for(training_files(settings, cache), start.tokenizer)
    usual_length = min(KINDS[store.kind].max_seq_len, start.shape.max_positions)
    length = settings.max_seq_len or (saved.max_seq_len if saved else usual_length)
    if length > start.shape.max_positions:
        raise InputError(f"--max-seq-len {length} is over the model's {start.shape.max_positions} positions")
    held_out = np.zeros(0, np.int64) if settings.valid else held_out_documents(store)
    train = stored_examples(store, length, without=held_out)
    require_targets(train, "--data")
    notes = train.notes()
    # Held-out data is checked for damage now, since an evaluation could not stop in good order.
    if settings.valid:
        valid = stored_examples(cache.store_for(settings.valid, start.tokenizer), length)
        valid.store.check_all()
        require_targets(valid, "--valid")
        if valid.fingerprint == train.fingerprint:
            notes.append("--valid is the training data, so its figures are not held-out ones")
        else:
            notes += valid.store.notes
    else:
        valid = stored_examples(store, length, only=held_out)
        store.check_documents(held_out)
        if not valid.targets:
            notes.append("too little data to hold any out; pass --valid for held-out figures")
    return Data(train, valid if valid.targets else None, len(held_out), notes, store.remarks, store.not_trained)


def make_sampler(settings: JobSettings, examples: Examples, saved: RunIdentity | None) -> Sampler:
    """The seed and the order are the flags', or else the checkpoint's, or else the defaults."""
    seed, order = (saved.seed, saved.data_order) if saved else (0, BY_PIECE)
    return Sampler(examples, seed if settings.seed is None else settings.seed, order=settings.data_order or order)
