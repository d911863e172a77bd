"""A run's examples: its sources, what is held out of them, and the order in which it meets them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from minimind_ds.config.kinds import KINDS, Kind
from minimind_ds.config.method import Method
from minimind_ds.config.settings import JobSettings
from minimind_ds.config.sizing import Epoch
from minimind_ds.data.sample.examples import Examples, require_targets
from minimind_ds.data.sample.held_out import held_out_documents
from minimind_ds.data.sample.mixture import MixtureSampler
from minimind_ds.data.sample.sampler import BY_EXAMPLE, BY_PIECE, RowOrder, Sampler
from minimind_ds.data.sample.stored import stored_examples
from minimind_ds.data.store.cache import Cache
from minimind_ds.data.store.token_store import TokenStore
from minimind_ds.errors import InputError
from minimind_ds.files import json_digest
from minimind_ds.train.checkpoint.identity import RunIdentity
from minimind_ds.train.inputs import StartingModel, source_files
from minimind_ds.train.prompt_data import as_examples, hold_out, read_prompt_files

# Other people's models state the most positions that they take, which may be far more than they were trained on.
MAX_ASSUMED_ROW_LENGTH = 2048
NOTHING_HELD_OUT = "too little data to hold any out; pass --valid for held-out figures"


@dataclass(frozen=True)
class Source:
    """One entry of --data under --data-weights, or else all of --data."""

    name: str
    share: float  # of the targets
    train: Examples
    held_out: Examples | None
    held_out_count: int


@dataclass(frozen=True)
class Data:
    """All that a run trains and evaluates on."""

    sources: list[Source]
    valid: Examples | None  # None for a mixture without --valid, whose sources' held-out parts stand for it
    notes: list[str]  # warnings
    remarks: list[str]  # what else is not trained on
    not_trained: dict[str, Any]  # the whole account of --data; for a mixture, by source

    @property
    def mixed_sources(self) -> list[Source]:
        """Empty unless the run has several."""
        return self.sources if len(self.sources) > 1 else []

    @property
    def main_kind(self) -> Kind:
        """The kind with the largest share, which decides the defaults."""
        kinds = [source.train.kind for source in self.sources]
        return max(kinds, key=lambda kind: sum(source.share for source in self.sources if source.train.kind == kind))

    @property
    def model_kind(self) -> Kind:
        """What the trained model is for: it can chat if any source teaches that."""
        return "chat" if any(KINDS[source.train.kind].uses_chat_template for source in self.sources) else "text"

    @property
    def fingerprint(self) -> str:
        if not self.mixed_sources:
            return self.sources[0].train.fingerprint
        return json_digest([source.train.fingerprint for source in self.sources])[:16]

    @property
    def valid_fingerprint(self) -> str:
        """Empty if nothing is held out."""
        if self.valid:
            return self.valid.fingerprint
        shares = [(source.held_out.fingerprint, source.share) for source in self.mixed_sources if source.held_out]
        return json_digest(shares)[:16] if shares else ""


def _row_length(
    settings: JobSettings, kinds: list[Kind], start: StartingModel, saved: RunIdentity | None, at_least: int = 0
) -> int:
    length = max(at_least, *(KINDS[kind].max_seq_len for kind in kinds))
    if start.base and start.base.path.is_dir() and settings.recipe_version != 1:
        # Training on shorter rows than before would wear away what the model can do with long ones.
        trained = start.base.trained.get("max_seq_len")
        if set(kinds) == {"text"}:
            length = trained or MAX_ASSUMED_ROW_LENGTH
        elif trained:
            length = max(length, trained)
    length = settings.max_seq_len or (saved.max_seq_len if saved else min(length, start.shape.max_positions))
    if length > start.shape.max_positions:
        raise InputError(f"--max-seq-len {length} is over the model's {start.shape.max_positions} positions")
    return length


def _source(name: str, share: float, store: TokenStore, length: int, holds_out: bool) -> Source:
    documents = held_out_documents(store) if holds_out else np.zeros(0, np.int64)
    train = stored_examples(store, length, without=documents)
    require_targets(train, name)
    held_out = stored_examples(store, length, only=documents) if len(documents) else None
    # Held-out data is checked for damage now, since an evaluation could not stop in good order.
    store.check_examples(documents)
    return Source(name, share, train, held_out if held_out and held_out.targets else None, len(documents))


def _require_alike(kinds: list[Kind], names: str) -> None:
    if "pairs" in kinds and len(set(kinds)) > 1:
        raise InputError(f"{names} must all hold preference pairs, or none of them: pairs have a loss of their own")


def _given_valid(
    settings: JobSettings, cache: Cache, start: StartingModel, sources: list[Source]
) -> tuple[Examples, list[str]]:
    """The examples of --valid, and the warnings about them."""
    store = cache.store_for(settings.valid, start.tokenizer)
    _require_alike([store.kind, sources[0].train.kind], "--data and --valid")
    store.check_all()
    valid = stored_examples(store, sources[0].train.max_seq_len)
    require_targets(valid, "--valid")
    if any(valid.fingerprint == source.train.fingerprint for source in sources):
        return valid, ["--valid is the training data, so its figures are not held-out ones"]
    return valid, store.notes


def load_data(settings: JobSettings, cache: Cache, start: StartingModel, saved: RunIdentity | None) -> Data:
    """Tokenise --data and --valid, unless the cache has them. Without --valid, hold a little of --data out."""
    if settings.reward:
        return _prompts(settings, cache, start, saved)
    stores = [cache.store_for(files, start.tokenizer) for files in source_files(settings, cache)]
    kinds = [store.kind for store in stores]
    _require_alike(kinds, "the entries of --data")
    length = _row_length(settings, kinds, start, saved)
    if len(stores) > 1:
        return _mixture(settings, cache, start, stores, length)
    source = _source("--data", 1.0, stores[0], length, holds_out=not settings.valid)
    valid, notes = _given_valid(settings, cache, start, [source]) if settings.valid else (source.held_out, [])
    if valid is None:
        notes = [NOTHING_HELD_OUT]
    return Data([source], valid, source.train.notes() + notes, stores[0].remarks, stores[0].not_trained)


def _prompts(settings: JobSettings, cache: Cache, start: StartingModel, saved: RunIdentity | None) -> Data:
    method = Method.from_flags(settings, saved.method if saved else {})
    length = _row_length(settings, ["prompts"], start, saved, at_least=2 * method.max_new_tokens)
    longest = max(0, length - method.max_new_tokens + 1)  # a reply's last token is a target, and no input
    read = read_prompt_files(source_files(settings, cache)[0], settings, cache, start.tokenizer, longest)
    if settings.valid:
        given = read_prompt_files(settings.valid, settings, cache, start.tokenizer, longest)
        train, held_out, notes = read.prompts, given.prompts, given.notes
    else:
        train, held_out = hold_out(read.prompts)
        notes = [] if held_out else [NOTHING_HELD_OUT]
    valid = as_examples(held_out, length, method) if held_out else None
    source = Source("--data", 1.0, as_examples(train, length, method), None, len(read.prompts) - len(train))
    return Data([source], valid, read.notes + notes, read.remarks, read.not_trained)


def _mixture(settings: JobSettings, cache: Cache, start: StartingModel, stores: list[TokenStore], length: int) -> Data:
    """Each source has a part held out, also beside --valid, so that each has a loss of its own."""
    sources: list[Source] = []
    notes, remarks = [], []
    for name, weight, store in zip(settings.data, settings.data_weights, stores, strict=True):
        if twin := next((source for source in sources if source.train.fingerprint == store.fingerprint), None):
            raise InputError(f"{twin.name} and {name} hold the same data. Name it once, with the sum of their weights.")
        share = float(f"{weight / sum(settings.data_weights):.9g}")  # so that 8 2 is the same as 0.8 0.2
        sources.append(_source(name, share, store, length, holds_out=True))
        notes += [f"{name}: {note}" for note in sources[-1].train.notes()]
        remarks += [f"{name}: {remark}" for remark in store.remarks]
        if sources[-1].held_out is None:
            notes.append(f"{name}: too little data to hold any out, so it has no held-out loss")
    valid, valid_notes = _given_valid(settings, cache, start, sources) if settings.valid else (None, [])
    accounts = {name: store.not_trained for name, store in zip(settings.data, stores, strict=True)}
    return Data(sources, valid, notes + valid_notes, remarks, {"sources": accounts})


def make_sampler(settings: JobSettings, data: Data, saved: RunIdentity | None) -> RowOrder:
    """A resumed run keeps its order, and its seed unless a flag states one."""
    seed, order = 0, BY_EXAMPLE if settings.recipe_version == 1 else BY_PIECE
    if saved:
        seed, order = saved.seed, saved.data_order
    if settings.seed is not None:
        seed = settings.seed
    if data.mixed_sources:
        return MixtureSampler(
            [source.train for source in data.sources], [source.share for source in data.sources], seed
        )
    return Sampler(data.sources[0].train, seed, order=order)


def epoch_of(sampler: RowOrder, data: Data) -> Epoch:
    """The size of one pass over the sampler's data."""
    targets = sampler.targets_per_epoch
    examples = round(sum(targets * one.share * one.train.count / one.train.targets for one in data.sources))
    return Epoch(sampler.rows_per_epoch(), targets, sampler.examples.max_seq_len, sampler.has_epochs, examples)
