"""Get a store or a trained tokenizer for some files, building it only when something has changed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from minimind_ds.config.kinds import KINDS
from minimind_ds.config.settings import CacheSettings
from minimind_ds.data.read.corpus import Corpus
from minimind_ds.data.store.token_store import FORMAT_VERSION, STORE_FILES, TokenStore, is_store, write_store
from minimind_ds.data.tokenize.tokenizer import Tokenizer, from_sentencepiece
from minimind_ds.data.tokenize.tokenizer_training import MIN_VOCABULARY, train_tokenizer
from minimind_ds.errors import InputError
from minimind_ds.files import atomic_file, default_cache_dir, json_digest, locked


def prepared_store(names: Sequence[str]) -> TokenStore | None:
    """The store that `names` is, or None if they are raw files."""
    stores = [path for name in names if is_store(path := Path(name).expanduser())]
    if stores and len(names) > 1:
        raise InputError(f"{stores[0]} is a prepared store, which must be the only path. Prepare the files together.")
    return TokenStore(stores[0]) if stores else None


@dataclass(frozen=True)
class Cache:
    """The cache folder, and how files are read into it."""

    settings: CacheSettings
    say: Callable[[str], None] = lambda message: None
    # Called often during long work; it may raise to stop that work.
    on_progress: Callable[[], None] = lambda: None

    @property
    def folder(self) -> Path:
        return self.settings.cache_dir or default_cache_dir()

    def tokenizer_for(self, names: Sequence[str], vocabulary_size: int) -> Tokenizer:
        """A prepared store's own tokenizer, or one trained on the files."""
        if store := prepared_store(names):
            return store.tokenizer
        if vocabulary_size < MIN_VOCABULARY:
            raise InputError(f"a vocabulary of {vocabulary_size} is too small to train; the least is {MIN_VOCABULARY}")
        corpus = Corpus(names, self.settings, self.on_progress)
        path = self.folder / "tokenizers" / f"{json_digest([corpus.identity(), vocabulary_size])[:24]}.model"
        with self._locked(path):
            if not path.is_file():
                self.say(f"training a tokenizer of {vocabulary_size:,} tokens")
                tokenizer = train_tokenizer((document for _, document in corpus.documents("sampling")), vocabulary_size)
                with atomic_file(path) as partial:
                    partial.write_bytes(tokenizer.sentencepiece or b"")
            return from_sentencepiece(path.read_bytes(), str(path))

    def store_for(self, names: Sequence[str], tokenizer: Tokenizer, out: Path | None = None) -> TokenStore:
        """The tokens of the files, in the cache or in `out`."""
        if store := prepared_store(names):
            if store.manifest["tokenizer_fingerprint"] != tokenizer.fingerprint:
                raise InputError(
                    f"{store.path} was prepared with tokenizer {store.manifest['tokenizer_fingerprint']}, but the "
                    f"tokenizer here is {tokenizer.fingerprint}. Prepare it again with this one, or pass the raw files."
                )
            if KINDS[store.kind].uses_chat_template and store.tokenizer.chat_template != tokenizer.chat_template:
                raise InputError(
                    f"{store.path} was prepared with another chat template. Prepare it again with this one."
                )
            return store
        corpus = Corpus(names, self.settings, self.on_progress)
        key = json_digest([FORMAT_VERSION, corpus.identity(), tokenizer.fingerprint, tokenizer.chat_template])[:24]
        path = out or self.folder / "stores" / key
        with self._locked(self.folder / "stores" / json_digest(path.resolve())[:24] if out else path):
            with suppress(InputError):  # a missing or damaged store is built again
                if (store := TokenStore(path)).manifest["source_key"] == key:
                    return store
            if foreign := [entry.name for entry in path.glob("*") if entry.name not in STORE_FILES]:
                raise InputError(f"{path} holds {foreign[0]}, which is no part of a token store. Choose another --out.")
            self.say(f"tokenising {', '.join(names)}")
            return write_store(path, corpus, tokenizer, key)

    @contextmanager
    def _locked(self, path: Path) -> Iterator[None]:
        try:
            with locked(path, self.on_progress):
                yield
        except OSError as error:
            where = error.filename or path.parent
            raise InputError(f"cannot write {where}: {error.strerror}. Make room, or choose --cache-dir.") from None
