"""Get a store or a trained tokenizer for some files, building it only when something has changed."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from minimind_ds import hub
from minimind_ds.buckets import client
from minimind_ds.buckets.address import Address
from minimind_ds.config.kinds import KINDS
from minimind_ds.config.settings import CacheSettings
from minimind_ds.data.read.corpus import Corpus
from minimind_ds.data.read.listing import Selection
from minimind_ds.data.read.splits import Purpose
from minimind_ds.data.store.token_store import (
    FORMAT_VERSION,
    MANIFEST,
    STORE_FILES,
    StoreDamaged,
    TokenStore,
    is_store,
)
from minimind_ds.data.store.writer import write_store
from minimind_ds.data.tokenize.thoughts import kinds_of_reply
from minimind_ds.data.tokenize.tokenizer import Tokenizer, from_sentencepiece
from minimind_ds.data.tokenize.tokenizer_training import MIN_VOCABULARY, train_tokenizer
from minimind_ds.errors import InputError
from minimind_ds.files import (
    atomic_file,
    cache_entry,
    default_cache_dir,
    evict_older_versions,
    json_digest,
    locked,
    read_json,
    write_json,
)
from minimind_ds.paths import is_address
from minimind_ds.privacy import only_for_the_owner


def prepared_store_path(names: Sequence[str]) -> Path | None:
    """The store that `names` is, or None if they are raw files."""
    stores = [name for name in names if _is_store(name)]
    if stores and len(names) > 1:
        raise InputError(
            f"{stores[0]} is a prepared store, which must be the only path. Prepare the files together, or train "
            "with --data-weights."
        )
    return hub.locate(stores[0], list(STORE_FILES)) if stores else None


def _is_store(name: str) -> bool:
    if address := Address.of(name):
        return client.read(address / MANIFEST) is not None
    return not is_address(name) and is_store(Path(name).expanduser())


@dataclass(frozen=True)
class Cache:
    """The cache folder, and how files are read into it."""

    settings: CacheSettings
    say: Callable[[str], None] = lambda message: None
    # Called often during long work; it may raise to stop that work.
    on_progress: Callable[[], None] = lambda: None

    selection: Selection = field(default_factory=Selection)

    def for_purpose(self, purpose: Purpose, without: Sequence[str] = ()) -> Cache:
        """Returns a cache that takes that split of a data set, `without` the files that those names stand for."""
        without = () if prepared_store_path(without) else without
        return replace(self, selection=replace(self.selection, purpose=purpose, without=without))

    @property
    def folder(self) -> Path:
        return self.settings.cache_dir or default_cache_dir()

    def tokenizer_for(self, names: Sequence[str], vocabulary_size: int) -> Tokenizer:
        """A prepared store's own tokenizer, or one trained on the files."""
        return self.tokenizer_for_sources([names], vocabulary_size)

    def tokenizer_for_sources(self, sources: Sequence[Sequence[str]], vocabulary_size: int) -> Tokenizer:
        """A mixture's sources share the first prepared store's tokenizer, or one that is trained on all files."""
        if prepared := next(filter(None, map(prepared_store_path, sources)), None):
            return TokenStore(prepared).tokenizer
        if vocabulary_size < MIN_VOCABULARY:
            raise InputError(f"a vocabulary of {vocabulary_size} is too small to train; the least is {MIN_VOCABULARY}")
        corpora = [self.corpus(names) for names in sources]
        path = cache_entry(
            self.folder / "tokenizers",
            origin=list(map(self._origin, sources)),
            version=[corpus.stamps() for corpus in corpora],
            variant=[corpora[0].settings.model_dump(), vocabulary_size],
            suffix=".model",
        )
        model = _read_with_digest(path)
        if model is None:
            with self._building(path):
                model = _read_with_digest(path) or self._train_tokenizer(corpora, vocabulary_size, path)
                evict_older_versions(path)
        return from_sentencepiece(model, str(path))

    def with_template_for(self, sources: Sequence[Sequence[str]], tokenizer: Tokenizer) -> Tokenizer:
        """The tokenizer, with a switch for thoughts if its chat template is our plain one and the replies have any.

        The switch is off by default, unless all replies have thoughts: such a model never learns to do without.
        """
        if tokenizer.chat_template != tokenizer.chatml():
            return tokenizer
        if prepared := next(filter(None, map(prepared_store_path, sources)), None):
            template = TokenStore(prepared).tokenizer.chat_template
            has_switch = template in (tokenizer.chatml(True), tokenizer.chatml(False))
            return replace(tokenizer, own_chat_template=template) if has_switch else tokenizer
        kinds = set().union(*map(self._kinds_of_reply, sources))
        if True not in kinds:
            return tokenizer
        return replace(tokenizer, own_chat_template=tokenizer.chatml(thinks_by_default=False not in kinds))

    def _kinds_of_reply(self, names: Sequence[str]) -> set[bool]:
        """This may take a pass over the files, so the answer is kept."""
        corpus = self.corpus(names)
        path = cache_entry(self.folder / "thoughts", self._origin(names), corpus.stamps(), corpus.settings.model_dump())
        with suppress(InputError):
            return set(read_json(path)["kinds"])
        kinds = kinds_of_reply(document for _, document in corpus.documents("looking for thoughts"))
        with suppress(InputError), self._building(path):  # a read-only cache serves too
            write_json(path, {"kinds": sorted(kinds)})
            evict_older_versions(path)
        return kinds

    def store_for(self, names: Sequence[str], tokenizer: Tokenizer, out: Path | None = None) -> TokenStore:
        """The tokens of the files, in the cache or in `out`."""
        if prepared := prepared_store_path(names):
            return _suiting(TokenStore(prepared), tokenizer)
        corpus = self.corpus(names)
        inputs = [
            FORMAT_VERSION,
            corpus.identity(),
            tokenizer.fingerprint,
            tokenizer.chat_template,
            tokenizer.separator,
        ]
        key = json_digest(inputs)[:24]
        path = out or cache_entry(self.folder / "stores", self._origin(names), corpus.stamps(), key)
        store = self._current_store(path, key)  # with no lock, so that a read-only cache serves too
        if store is None:
            with self._building(path, is_in_cache=out is None):
                store = self._current_store(path, key) or self._build_store(path, key, corpus, tokenizer, names)
                if out is None:
                    evict_older_versions(path)
        files = corpus.file_account()
        store.warnings += files.other_warnings
        store.notes += files.notes()
        store.not_trained["files"] = files.not_trained()["files"]
        return store

    def corpus(self, names: Sequence[str], as_prompts: bool = False) -> Corpus:
        """The files, as this cache reads them."""
        return Corpus(names, self.settings, self.selection, self.on_progress, as_prompts)

    def _origin(self, names: Sequence[str]) -> object:
        """One folder gives a store for each of its splits, and none of them replaces another."""
        return [full_names(names), self.selection.purpose, full_names(self.selection.without)]

    def _train_tokenizer(self, corpora: list[Corpus], vocabulary_size: int, path: Path) -> bytes:
        self.say(f"training a tokenizer of {vocabulary_size:,} tokens")
        documents = (document for corpus in corpora for _, document in corpus.documents("sampling"))
        model = train_tokenizer(documents, vocabulary_size).sentencepiece or b""
        for file, content in ((path, model), (path.with_suffix(".sha256"), hashlib.sha256(model).digest())):
            with atomic_file(file) as partial:
                partial.write_bytes(content)
        return model

    def _current_store(self, path: Path, key: str) -> TokenStore | None:
        def forget() -> None:
            with suppress(OSError):
                (path / MANIFEST).unlink()

        try:
            store = TokenStore(path, forget)
            return store if store.manifest.source_key == key and store.tokenizer else None
        except StoreDamaged as damage:
            self.say(f"warning: {damage.finding}")
        except InputError:
            pass  # it is not there, or cannot even be read
        return None

    def _build_store(
        self, path: Path, key: str, corpus: Corpus, tokenizer: Tokenizer, names: Sequence[str]
    ) -> TokenStore:
        if foreign := [entry.name for entry in path.glob("*") if entry.name not in STORE_FILES]:
            raise InputError(f"{path} holds {foreign[0]}, which is no part of a token store. Choose another --out.")
        sources = full_names(names)
        self._require_same_source(path, sources)
        self.say(f"tokenising {', '.join(names)}")
        write_store(path, corpus, tokenizer, key, sources)
        store = self._current_store(path, key)
        if store is None:
            raise StoreDamaged(f"{path} is damaged though it was just written. Check the disk.")
        return store

    def _require_same_source(self, path: Path, sources: list[str]) -> None:
        try:
            there = TokenStore(path)
            there.tokenizer  # noqa: B018  (loading it checks it)
        except InputError:
            return  # there is none, or it is damaged
        there.manifest.require_sources(sources, str(path))
        self.say(f"replacing {path}: its files, or the way that they are read or tokenised, have changed")

    @contextmanager
    def _building(self, path: Path, is_in_cache: bool = True) -> Iterator[None]:
        """Only one process at a time builds `path`."""
        flag = "--cache-dir" if is_in_cache else "--out"
        try:
            # Whoever makes a file private later on does not think of its copy in the cache.
            with only_for_the_owner(path.parent) if is_in_cache else nullcontext(), locked(path, self.on_progress):
                yield
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}. Make room, or choose another {flag}.") from None


def full_names(names: Sequence[str]) -> list[str]:
    """Returns names that mean the same in any working directory."""
    return [name if is_address(name) else str(Path(name).expanduser().resolve()) for name in names]


def _read_with_digest(path: Path) -> bytes | None:
    """None if the file is missing, or is not what was written."""
    with suppress(OSError):
        content = path.read_bytes()
        if hashlib.sha256(content).digest() == path.with_suffix(".sha256").read_bytes():
            return content
    return None


def _suiting(store: TokenStore, tokenizer: Tokenizer) -> TokenStore:
    """A prepared store, if it was made with `tokenizer`."""
    if store.manifest.tokenizer_fingerprint != tokenizer.fingerprint:
        raise InputError(
            f"{store.path} was prepared with tokenizer {store.manifest.tokenizer_fingerprint}, but the "
            f"tokenizer here is {tokenizer.fingerprint}. Prepare it again with this one, or pass the raw files."
        )
    if KINDS[store.kind].uses_chat_template and store.tokenizer.chat_template != tokenizer.chat_template:
        raise InputError(f"{store.path} was prepared with another chat template. Prepare it again with this one.")
    return store
