"""Read a run's data: choose the length of its rows, and hold some of it out for validation."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from minimind_ds.config.batch import ceil_div
from minimind_ds.config.kinds import KINDS, Kind
from minimind_ds.config.settings import JobSettings
from minimind_ds.data.sample.examples import Examples, require_targets
from minimind_ds.data.sample.labels import LabelledRows, LabelTable
from minimind_ds.data.sample.prompts import Prompts, TokenisedPrompt
from minimind_ds.data.sample.stored import fitting_length, lost_share_of, require_room, stored_examples
from minimind_ds.data.sample.validation import (
    Ids,
    copies_share,
    copies_warning,
    evenly_spaced,
    held_out_count,
    held_out_documents,
    occurrences,
    scattered,
    tokens_of,
    within_cap,
    without_copies,
)
from minimind_ds.data.store.cache import Cache, prepared_store_path
from minimind_ds.data.store.token_store import TokenStore
from minimind_ds.errors import InputError
from minimind_ds.files import json_digest
from minimind_ds.objectives.objective import ReplyBudget
from minimind_ds.runs.data import Data, Source
from minimind_ds.runs.inputs import StartingModel, source_files
from minimind_ds.runs.migrate import FROM_FILES, FROM_FOLDERS
from minimind_ds.runs.prompt_data import read_prompt_files
from minimind_ds.runs.run_config import RunConfig
from minimind_ds.runs.task import ROW_LENGTHS, choose_labels, held_out_by_class

# Other people's models state the most positions that they take, which may be far more than they were trained on.
MAX_ASSUMED_ROW_LENGTH = 2048
NOTHING_HELD_OUT = "too little data to hold any out; pass --valid for validation metrics"
CHECKED_AT_ONCE = 50_000  # examples of --valid, for copies in the training data
MANY_COPIES, FEW_COPIES = 0.02, 2  # over both that share and that number, copies get a warning and not a note


def load_data(
    settings: JobSettings,
    cache: Cache,
    start: StartingModel,
    saved: RunConfig | None,
    budget: ReplyBudget | None = None,
) -> Data:
    """Tokenise --data and --valid, unless the cache has them. Without --valid, hold a little of --data out.

    With a `budget` for their replies, the records are read as prompts. `saved` is the config of a resumed run.
    """
    loader = _Loader(settings, cache, start, saved)
    return loader.prompts(budget) if budget else loader.stores()


@dataclass
class _Loader:
    """What it refuses, it refuses only a new run. One that has begun must be able to finish."""

    settings: JobSettings
    cache: Cache
    start: StartingModel
    saved: RunConfig | None
    held_out_ids: dict[str, list[int]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    labels: LabelTable | None = None

    @functools.cached_property
    def _valid_names(self) -> list[str]:
        """Those of --valid, or else those of --data that have a validation split. A mixture holds its own out."""
        settings = self.settings
        if settings.valid or settings.data_weights or prepared_store_path(settings.data):
            return settings.valid
        return self.cache.corpus(settings.data).listing.with_validation

    def stores(self) -> Data:
        settings, tokenizer = self.settings, self.start.tokenizer
        names = source_files(settings)
        stores = [self.cache.for_purpose("train", settings.valid).store_for(files, tokenizer) for files in names]
        _require_alike([store.kind for store in stores], "the entries of --data")
        if not self.saved:
            for store in stores:
                store.require_sound_reader()
        given = (
            [self.cache.for_purpose("validation").store_for(self._valid_names, tokenizer)] if self._valid_names else []
        )
        for store in given:
            _require_alike([store.kind, stores[0].kind], "--data and --valid")
        self.labels, self.notes = choose_labels(settings, stores)
        length = self._length_for(stores, given)
        if len(stores) > 1:
            sources = self._mixture(stores, length)
            account = {"sources": {name: store.not_trained for name, store in zip(settings.data, stores, strict=True)}}
        else:
            sources = [self._source("--data", 1.0, stores[0], stores, length)]
            self.warnings[:0], self.notes[:0], account = (
                sources[0].train.warnings(),
                stores[0].notes,
                stores[0].not_trained,
            )
        valid = sources[0].held_out if len(sources) == 1 else None
        if given:
            valid = self._given_valid(given[0], stores, length)
            self.notes += self._validation_split()
        elif self.labels and valid is None:
            self.notes.append(
                "the table is too small to spare any rows for validation. So test the model with `eval`, and pass "
                "--valid if its predictions are to have a confidence"
            )
        elif len(sources) == 1 and valid is None:
            self.warnings.append(NOTHING_HELD_OUT)
        noticed = set().union(*map(_noticed, stores, names))
        return Data(sources, valid, self.warnings, self.notes, account, self.held_out_ids, noticed)

    def prompts(self, budget: ReplyBudget) -> Data:
        settings, cache, tokenizer = self.settings, self.cache, self.start.tokenizer
        read = read_prompt_files(
            settings.data, cache.for_purpose("train", settings.valid), tokenizer, budget, settings.reward
        )
        usual = max(2 * budget.tokens, self._usual_length(["prompts"]))
        given = None
        if self._valid_names:
            given = read_prompt_files(
                self._valid_names, cache.for_purpose("validation"), tokenizer, budget, settings.reward
            )
        files = list(filter(None, [read, given]))
        most = self.start.shape.max_positions
        length = self._row_length(lambda length: max(one.lost_share(length) for one in files), usual, most, "prompts")
        read = read.within(length, "--data")
        teacher, longest = self.start.teacher, max(len(tokens) for _, tokens in read.prompts)
        if teacher and not self.saved and longest >= teacher.context_length:
            raise InputError(
                f"a prompt of --data has {longest:,} tokens, and the teacher was trained on {teacher.context_length:,} "
                "positions, so it would teach noise there. Leave the long prompts out, or choose another teacher."
            )
        self.warnings[:0], self.notes[:0] = read.warnings, read.notes
        counts = Counter(tokens.tobytes() for _, tokens in read.prompts)

        def occurrences_of(prompts: list[TokenisedPrompt]) -> NDArray[np.int64]:
            return np.array([counts[tokens.tobytes()] for _, tokens in prompts], np.int64)

        count, have_copies = len(read.prompts), occurrences_of(read.prompts) > 1
        spaced = evenly_spaced(held_out_count("prompts", count), count)
        places = set(self._hold_out("--data", "prompts", spaced, count, lambda ids: have_copies[ids]).tolist())
        train = [prompt for place, prompt in enumerate(read.prompts) if place not in places]
        held_out = [prompt for place, prompt in enumerate(read.prompts) if place in places]
        if given:
            given = given.within(length, "--valid")
            self.warnings += given.warnings
            self.notes += self._validation_split()
            overlap = self._overlap(occurrences_of(given.prompts) > 0)
            held_out = [prompt for prompt, is_trained in zip(given.prompts, overlap, strict=True) if not is_trained]
        elif not held_out:
            self.warnings.append(NOTHING_HELD_OUT)
        valid = Prompts(held_out, length, budget.replies, budget.tokens) if held_out else None
        source = Source("--data", 1.0, Prompts(train, length, budget.replies, budget.tokens), None, len(counts) / count)
        return Data([source], valid, self.warnings, self.notes, read.not_trained, self.held_out_ids, read.noticed)

    def _validation_split(self) -> list[str]:
        return (
            []
            if self.settings.valid
            else [f"the validation split of {', '.join(self._valid_names)} is the validation set"]
        )

    def _usual_length(self, kinds: list[Kind]) -> int:
        length, base = max(KINDS[kind].max_seq_len for kind in kinds), self.start.base
        if base is None or not base.path.is_dir():
            return length
        # Training on shorter rows than before would wear away what the model can do with long ones.
        trained = max(base.trained["max_seq_len"], base.row_length or 0) if "max_seq_len" in base.trained else 0
        return int(trained or MAX_ASSUMED_ROW_LENGTH if set(kinds) == {"text"} else max(length, trained))

    def _length_for(self, stores: list[TokenStore], valid: list[TokenStore]) -> int:
        @functools.cache
        def lost_share(length: int) -> float:
            return max(lost_share_of(store, length) for store in stores + valid)

        most, teacher = self.start.shape.max_positions, self.start.teacher
        if teacher and not self.saved:
            # Past the length that it was trained on, a teacher's predictions are noise.
            asked, known = self.settings.max_seq_len, teacher.context_length
            if max(stored_examples(store, asked or most).longest_segment() for store in stores) > known:
                if asked:
                    raise InputError(
                        f"--max-seq-len {asked:,} is past the {known:,} positions that the teacher was trained on, so "
                        f"it would teach noise there. Leave the flag out, or give --max-seq-len {known}."
                    )
                most = min(most, known)
        usual = self._usual_length([store.kind for store in stores])
        if self.labels:
            usual = next((length for length in ROW_LENGTHS if not lost_share(length)), usual)
        return self._row_length(lost_share, usual, most, "replies")

    def _row_length(self, lost_share: Callable[[int], float], usual: int, most: int, what: str) -> int:
        """The stated length, or else one that the data fits into. `most` is what the models can take."""
        stated = self.settings.max_seq_len
        if stated and stated > most:
            raise InputError(f"--max-seq-len {stated} is over the model's {most} positions")
        length = stated or fitting_length(lost_share, usual, most)
        if not self.saved and not self.settings.skip_bad:
            require_room(lost_share, length, most, what)
        return length

    def _mixture(self, stores: list[TokenStore], length: int) -> list[Source]:
        sources: list[Source] = []
        for name, share, store in zip(self.settings.data, self.settings.data_shares, stores, strict=True):
            if twin := next((source for source in sources if source.train.fingerprint == store.fingerprint), None):
                raise InputError(
                    f"{twin.name} and {name} hold the same data. Name it once, with the sum of their weights."
                )
            sources.append(self._source(name, share, store, stores, length))
            self.warnings += [f"{name}: {warning}" for warning in sources[-1].train.warnings()]
            self.notes += [f"{name}: {note}" for note in store.notes]
            if sources[-1].held_out is None:
                self.warnings.append(f"{name}: too little data to hold any out, so it has no validation loss")
        return sources

    def _source(self, name: str, share: float, store: TokenStore, stores: list[TokenStore], length: int) -> Source:
        def have_copies(ids: Ids) -> NDArray[np.bool_]:
            return _occurrences(store, ids, stores) > 1

        spaced = held_out_documents(store)
        if self.labels:
            rows, spaced = held_out_by_class(self.labels, len(spaced))
            chosen = self._hold_out(name, store.fingerprint, spaced, len(rows), have_copies, rows.take)
        else:
            chosen = self._hold_out(name, store.fingerprint, spaced, store.examples, have_copies)
        documents = within_cap(store, chosen)
        self.held_out_ids[store.fingerprint] = documents.tolist()
        copies = 0.0 if self.saved else copies_share(store)
        if warning := copies_warning(store, copies):
            self.warnings.append(f"{name}: {warning}")
        examples: Callable[..., Examples] = stored_examples
        if self.labels:
            examples = functools.partial(LabelledRows, table=self.labels)
        train = examples(store, length, without=documents)
        require_targets(train, name)
        held_out = examples(store, length, only=documents) if len(documents) else None
        # Validation data is checked for damage now, since an evaluation could not stop in good order.
        store.check_examples(documents)
        return Source(name, share, train, held_out if held_out and held_out.targets else None, 1 - copies)

    def _hold_out(
        self,
        name: str,
        key: str,
        spaced: Ids,
        among: int,
        have_copies: Callable[[Ids], NDArray[np.bool_]],
        ids_at: Callable[[Ids], Ids] = lambda places: places,
    ) -> Ids:
        """Choose a source's examples for validation, near the evenly `spaced` places. `key` is its fingerprint."""
        chosen = spaced[:0]
        if self.saved and self.saved.held_out:
            # The run keeps its choice. If an upgrade has renumbered its examples, any may have been trained on.
            chosen = np.array(self.saved.held_out.get(key, []), np.int64)
        elif self.saved:  # it has no list, so they are evenly spaced
            chosen = spaced if self.saved.held_out_count else chosen
        elif len(spaced) and (not self._valid_names or len(self.settings.data_weights) > 1):  # each source gets a loss
            places, copied = without_copies(scattered(spaced, among), among, lambda some: have_copies(ids_at(some)))
            chosen = np.sort(ids_at(places))
            if copied:
                are_many = copied > min(len(spaced) - 1, max(FEW_COPIES, MANY_COPIES * len(spaced)))
                (self.warnings if are_many else self.notes).append(
                    f"{copied:,} of {len(spaced):,} examples drawn from {name} to be held out "
                    f"({copied / len(spaced):.0%}) have an exact copy in the training data, and stay in it"
                )
        self.held_out_ids[key] = chosen.tolist()
        return chosen

    def _given_valid(self, store: TokenStore, stores: list[TokenStore], length: int) -> Examples | None:
        store.check_all()
        lots = np.array_split(np.arange(store.examples), ceil_div(store.examples, CHECKED_AT_ONCE))
        overlap = self._overlap(np.concatenate([_occurrences(store, lot, stores) > 0 for lot in lots]))
        if overlap.all():
            return None
        valid = stored_examples(store, length, without=np.flatnonzero(overlap))
        require_targets(valid, "--valid")
        if overlap.any():
            valid.fingerprint = json_digest([store.fingerprint, np.flatnonzero(overlap).tolist()])[:16]
        self.warnings += [f"--valid: {warning}" for warning in valid.warnings()]
        return valid

    def _overlap(self, is_trained: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Say how many examples of --valid are left out, because a model would know them by heart."""
        if is_trained.all():
            self.warnings.append("all of --valid is in the training data, so it is left out, and gives no metrics")
        elif is_trained.any():
            self.notes.append(
                f"{is_trained.sum():,} of {len(is_trained):,} examples of --valid also occur in the training data, "
                "and are left out of its metrics"
            )
        return is_trained


def _noticed(store: TokenStore, names: list[str]) -> set[str]:
    """What the reader met in making that store of those files. Empty for a store that was prepared."""
    if prepared_store_path(names):
        return set()
    found = {FROM_FILES, *store.manifest.records, *store.manifest.counts, *store.not_trained["files"]}
    return found if all(Path(name).expanduser().is_file() for name in names) else found | {FROM_FOLDERS}


def _occurrences(store: TokenStore, examples: Ids, stores: list[TokenStore]) -> NDArray[np.int64]:
    """How often each of the store's `examples` occurs in all `stores` together."""
    wanted = [tokens_of(store, example) for example in examples.tolist()]
    return np.sum([occurrences(one, wanted) for one in stores], axis=0)


def _require_alike(kinds: list[Kind], names: str) -> None:
    if "pairs" in kinds and len(set(kinds)) > 1:
        raise InputError(f"{names} must all hold preference pairs, or none of them: pairs have a loss of their own")
