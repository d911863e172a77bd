"""A run's examples: its sources, what is held out of them, and the order in which it meets them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minimind_ds.config.kinds import KINDS, Kind
from minimind_ds.config.legacy import rules_of
from minimind_ds.config.settings import JobSettings
from minimind_ds.config.sizing import Epoch
from minimind_ds.data.sample.copies import copies_warning, occurrences, tokens_of
from minimind_ds.data.sample.examples import Examples, require_targets
from minimind_ds.data.sample.held_out import (
    Ids,
    evenly_spaced,
    held_out_count,
    held_out_documents,
    scattered,
    within_cap,
    without_copies,
)
from minimind_ds.data.sample.mixture import MixtureSampler
from minimind_ds.data.sample.prompts import Prompts, TokenisedPrompt
from minimind_ds.data.sample.sampler import BY_PIECE, LATEST_ORDER, RowOrder, Sampler
from minimind_ds.data.sample.stored import stored_examples
from minimind_ds.data.store.cache import Cache
from minimind_ds.data.store.token_store import TokenStore
from minimind_ds.errors import InputError
from minimind_ds.files import json_digest
from minimind_ds.job.identity import RunIdentity
from minimind_ds.job.inputs import StartingModel, source_files
from minimind_ds.job.prompt_data import read_prompt_files
from minimind_ds.job.state import RunState
from minimind_ds.objectives.objective import ReplyBudget

# Other people's models state the most positions that they take, which may be far more than they were trained on.
MAX_ASSUMED_ROW_LENGTH = 2048
NOTHING_HELD_OUT = "too little data to hold any out; pass --valid for held-out figures"
MAX_CHECKED_FOR_COPIES = 5000
MANY_COPIES, FEW_COPIES = 0.02, 2  # over both that share and that number, copies get a warning and not a note


@dataclass(frozen=True)
class Source:
    """One entry of --data under --data-weights, or else all of --data."""

    name: str
    share: float  # of what the loss counts: targets, or pairs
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
    order: int
    chosen_held_out: dict[str, list[int]]  # see `RunState.held_out`

    @property
    def mixed_sources(self) -> list[Source]:
        """Empty unless the run has several."""
        return self.sources if len(self.sources) > 1 else []

    @property
    def held_out_sets(self) -> list[Examples]:
        """Those that the main held-out figures rest on."""
        return [self.valid] if self.valid else [source.held_out for source in self.mixed_sources if source.held_out]

    @property
    def kinds(self) -> list[Kind]:
        """Each source's."""
        return [source.train.kind for source in self.sources]

    @property
    def main_kind(self) -> Kind:
        """The kind with the largest share, which decides the defaults."""
        return max(
            self.kinds, key=lambda kind: sum(source.share for source in self.sources if source.train.kind == kind)
        )

    @property
    def model_kind(self) -> Kind:
        """What the trained model is for: it can chat if any source teaches that."""
        return "chat" if any(KINDS[source.train.kind].uses_chat_template for source in self.sources) else "text"

    @property
    def longest_segment(self) -> int:
        return max(source.train.longest_segment() for source in self.sources)

    def target_share(self, source: Source) -> float:
        """Its share of the targets. The loss counts a pair once, however long it is."""
        if source.train.kind != "pairs" or self.order < LATEST_ORDER:
            return source.share

        def targets(one: Source) -> float:
            return one.share * one.train.targets / (one.train.count - one.train.dropped)

        return targets(source) / sum(map(targets, self.sources))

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
    if start.base and start.base.path.is_dir() and rules_of(settings.recipe_version).keeps_row_length:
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


@dataclass
class _HeldOut:
    """Chooses what is held out of each source, and says what copies do to held-out figures."""

    saved: RunState | None
    order: int
    chosen: dict[str, list[int]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)

    def choose(
        self, name: str, key: str, spaced: Ids, among: int, have_copies: Callable[[Ids], NDArray[np.bool_]]
    ) -> Ids:
        """A resumed run keeps its choice. `key` is the source's fingerprint."""
        chosen = spaced
        if self.saved:
            chosen = np.array(self.saved.held_out.get(key, spaced), np.int64)
        elif self.order < LATEST_ORDER:
            self.warn_of_leak(f"held out of {name}", have_copies(spaced))
        else:
            chosen, copied = without_copies(scattered(spaced, among), among, have_copies)
            if copied:
                self._list_for(copied, len(spaced)).append(
                    f"{copied:,} of {len(spaced):,} examples drawn from {name} to be held out "
                    f"({copied / len(spaced):.0%}) have an exact copy in the training data, and stay in it"
                )
        if not np.array_equal(chosen, spaced):
            self.chosen[key] = chosen.tolist()
        return chosen

    def _list_for(self, copies: int, checked: int) -> list[str]:
        return self.notes if copies > min(checked - 1, max(FEW_COPIES, MANY_COPIES * checked)) else self.remarks

    def warn_of_leak(self, where: str, in_training: NDArray[np.bool_]) -> None:
        if in_training.any():
            self._list_for(int(in_training.sum()), len(in_training)).append(
                f"{in_training.sum():,} of {len(in_training):,} checked examples {where} "
                f"({in_training.mean():.0%}) also occur in the training data, which flatters the held-out figures"
            )


def _occurrences(store: TokenStore, examples: Ids, stores: list[TokenStore]) -> NDArray[np.int64]:
    """How often each of the store's `examples` occurs in all `stores` together."""
    wanted = [tokens_of(store, example) for example in examples.tolist()]
    return np.sum([occurrences(one, wanted) for one in stores], axis=0)


def _source(
    name: str, share: float, store: TokenStore, stores: list[TokenStore], length: int, held: _HeldOut, holds_out: bool
) -> Source:
    documents = np.zeros(0, np.int64)
    if holds_out:
        spaced = held_out_documents(store)
        chosen = held.choose(
            name, store.fingerprint, spaced, store.examples, lambda ids: _occurrences(store, ids, stores) > 1
        )
        documents = within_cap(store, chosen)
    if not held.saved and (copies := copies_warning(store)):
        held.notes.append(f"{name}: {copies}")
    train = stored_examples(store, length, without=documents, order=held.order)
    require_targets(train, name)
    held_out = stored_examples(store, length, only=documents, order=held.order) if len(documents) else None
    # Held-out data is checked for damage now, since an evaluation could not stop in good order.
    store.check_examples(documents)
    return Source(name, share, train, held_out if held_out and held_out.targets else None, len(documents))


def _require_alike(kinds: list[Kind], names: str) -> None:
    if "pairs" in kinds and len(set(kinds)) > 1:
        raise InputError(f"{names} must all hold preference pairs, or none of them: pairs have a loss of their own")


def _given_valid(
    settings: JobSettings, cache: Cache, start: StartingModel, stores: list[TokenStore], length: int, held: _HeldOut
) -> Examples:
    store = cache.store_for(settings.valid, start.tokenizer)
    _require_alike([store.kind, stores[0].kind], "--data and --valid")
    store.check_all()
    valid = stored_examples(store, length, order=held.order)
    require_targets(valid, "--valid")
    if any(store.fingerprint == one.fingerprint for one in stores):
        held.notes.append("--valid is the training data, so its figures are not held-out ones")
        return valid
    held.notes += store.notes
    if not held.saved or held.saved.valid_fingerprint != valid.fingerprint:
        checked = evenly_spaced(min(store.examples, MAX_CHECKED_FOR_COPIES), store.examples)
        held.warn_of_leak("of --valid", _occurrences(store, checked, stores) > 0)
    return valid


def load_data(
    settings: JobSettings, cache: Cache, start: StartingModel, saved: RunState | None, budget: ReplyBudget | None = None
) -> Data:
    """Tokenise --data and --valid, unless the cache has them. Without --valid, hold a little of --data out.

    With a `budget` for their replies, the records are read as prompts.
    """
    identity = saved.identity if saved else None
    held = _HeldOut(saved, identity.data_order if identity else settings.recipe_version or LATEST_ORDER)
    if budget:
        return _prompts(settings, cache, start, identity, held, budget)
    stores = [cache.store_for(files, start.tokenizer) for files in source_files(settings, cache)]
    kinds = [store.kind for store in stores]
    _require_alike(kinds, "the entries of --data")
    length = _row_length(settings, kinds, start, identity)
    if len(stores) > 1:
        return _mixture(settings, cache, start, stores, length, held)
    source = _source("--data", 1.0, stores[0], stores, length, held, holds_out=not settings.valid)
    valid = _given_valid(settings, cache, start, stores, length, held) if settings.valid else source.held_out
    notes = source.train.notes() + held.notes + ([] if valid else [NOTHING_HELD_OUT])
    return Data(
        [source], valid, notes, stores[0].remarks + held.remarks, stores[0].not_trained, held.order, held.chosen
    )


def _prompts(
    settings: JobSettings,
    cache: Cache,
    start: StartingModel,
    saved: RunIdentity | None,
    held: _HeldOut,
    budget: ReplyBudget,
) -> Data:
    length = _row_length(settings, ["prompts"], start, saved, at_least=2 * budget.tokens)
    longest = max(0, length - budget.tokens + 1)  # a reply's last token is a target, and no input
    read = read_prompt_files(source_files(settings, cache)[0], settings, cache, start.tokenizer, budget, longest)
    counts = Counter(tokens.tobytes() for _, tokens in read.prompts)

    def occurrences_of(prompts: list[TokenisedPrompt]) -> NDArray[np.int64]:
        return np.array([counts[tokens.tobytes()] for _, tokens in prompts], np.int64)

    train = read.prompts
    if settings.valid:
        given = read_prompt_files(settings.valid, settings, cache, start.tokenizer, budget, longest)
        held_out = given.prompts
        held.notes += given.notes
        held.warn_of_leak("of --valid", occurrences_of(held_out) > 0)
    else:
        have_copies = occurrences_of(train) > 1
        chosen = held.choose(
            "--data",
            "prompts",
            evenly_spaced(held_out_count("prompts", len(train)), len(train)),
            len(train),
            lambda ids: have_copies[ids],
        )
        places = set(chosen.tolist())
        held_out = [prompt for place, prompt in enumerate(train) if place in places]
        train = [prompt for place, prompt in enumerate(train) if place not in places]
    valid = Prompts(held_out, length, budget.replies, budget.tokens) if held_out else None
    source = Source(
        "--data", 1.0, Prompts(train, length, budget.replies, budget.tokens), None, len(read.prompts) - len(train)
    )
    notes = read.notes + held.notes + ([] if valid else [NOTHING_HELD_OUT])
    return Data([source], valid, notes, read.remarks + held.remarks, read.not_trained, held.order, held.chosen)


def _mixture(
    settings: JobSettings, cache: Cache, start: StartingModel, stores: list[TokenStore], length: int, held: _HeldOut
) -> Data:
    """Each source has a part held out, also beside --valid, so that each has a loss of its own."""
    sources: list[Source] = []
    notes, remarks = [], []
    for name, share, store in zip(settings.data, settings.data_shares, stores, strict=True):
        if twin := next((source for source in sources if source.train.fingerprint == store.fingerprint), None):
            raise InputError(f"{twin.name} and {name} hold the same data. Name it once, with the sum of their weights.")
        sources.append(_source(name, share, store, stores, length, held, holds_out=True))
        notes += [f"{name}: {note}" for note in sources[-1].train.notes()]
        remarks += [f"{name}: {remark}" for remark in store.remarks]
        if sources[-1].held_out is None:
            notes.append(f"{name}: too little data to hold any out, so it has no held-out loss")
    valid = _given_valid(settings, cache, start, stores, length, held) if settings.valid else None
    accounts = {name: store.not_trained for name, store in zip(settings.data, stores, strict=True)}
    order = max(BY_PIECE, held.order)  # the first release had no mixtures
    return Data(sources, valid, notes + held.notes, remarks + held.remarks, {"sources": accounts}, order, held.chosen)


def make_sampler(settings: JobSettings, data: Data, saved: RunIdentity | None) -> RowOrder:
    """A resumed run keeps its seed unless a flag states one."""
    seed = settings.seed if settings.seed is not None else saved.seed if saved else 0
    if data.mixed_sources:
        shares = list(map(data.target_share, data.sources))
        return MixtureSampler([source.train for source in data.sources], shares, seed, data.order)
    return Sampler(data.sources[0].train, seed, order=data.order)


def epoch_of(sampler: RowOrder, data: Data) -> Epoch:
    """The size of one pass over the sampler's data."""
    targets = sampler.targets_per_epoch
    examples = round(
        sum(targets * data.target_share(one) * one.train.count / one.train.targets for one in data.sources)
    )
    return Epoch(sampler.rows_per_epoch(), targets, sampler.examples.max_seq_len, sampler.has_epochs, examples)
