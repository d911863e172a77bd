"""The token store: a corpus tokenised once, and memory-mapped. docs/formats.md describes the files."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minimind_ds.config.kinds import KINDS, Kind
from minimind_ds.data.read.corpus import Corpus
from minimind_ds.data.read.formats import BadRecord
from minimind_ds.data.tokenize.chat import ChatFormat
from minimind_ds.data.tokenize.tokenizer import Tokenizer, load_tokenizer
from minimind_ds.errors import InputError
from minimind_ds.files import atomic_folder, json_digest, read_json, require_format, write_json

FORMAT_VERSION = 1
MANIFEST = "store.json"
ARRAYS = ("tokens.bin", "offsets.bin", "masks.bin")
STORE_FILES = (MANIFEST, *ARRAYS, "tokenizer.json", "tokenizer_config.json", "tokenizer.model")
BATCH_CHARACTERS = 500_000
Encoded = tuple[NDArray[np.int32], NDArray[np.bool_] | None]


def is_store(path: Path) -> bool:
    """Whether `path` is the folder of a token store."""
    return (path / MANIFEST).is_file()


class TokenStore:
    """Document i is `tokens[offsets[i] : offsets[i + 1]]`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = read_json(path / MANIFEST)
        require_format(self.manifest, FORMAT_VERSION, path / MANIFEST)
        self.kind: Kind = self.manifest["kind"]
        self.fingerprint: str = self.manifest["fingerprint"]
        self.tokens = self._map("tokens.bin", self.manifest["dtype"], self.manifest["tokens"])
        self.offsets = self._map("offsets.bin", "<i8", self.manifest["documents"] + 1)
        self.notes: list[str] = self.manifest["notes"]
        # Which tokens are targets. Text stores no mask, since all are.
        self.masks = np.broadcast_to(True, len(self.tokens))
        if KINDS[self.kind].uses_chat_template:
            self.masks = self._map("masks.bin", "bool", len(self.tokens))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The one that the store was made with."""
        return load_tokenizer(self.path)

    def _map(self, name: str, dtype: str, count: int) -> NDArray[Any]:
        file = self.path / name
        if not file.is_file() or file.stat().st_size != count * np.dtype(dtype).itemsize:
            raise InputError(f"{file} is missing or cut off. Copy the store again, or delete it and prepare it anew.")
        return np.asarray(np.memmap(file, dtype, mode="r"))


def write_store(path: Path, corpus: Corpus, tokenizer: Tokenizer, source_key: str) -> TokenStore:
    """Tokenise `corpus`. `source_key` lets the cache tell later whether the store is still current."""
    dtype = "<u2" if tokenizer.size <= 1 << 16 else "<u4"
    digests = {name: hashlib.sha256() for name in ARRAYS}
    documents = tokens = 0
    with atomic_folder(path) as folder, ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in digests}

        def append(name: str, array: NDArray[Any]) -> None:
            files[name].write(array.data)
            digests[name].update(array.data)

        append("offsets.bin", np.zeros(1, "<i8"))
        for batch in _encoded_batches(corpus, tokenizer):
            ends = tokens + np.cumsum([len(ids) for ids, _ in batch], dtype="<i8")
            append("tokens.bin", np.concatenate([ids for ids, _ in batch]).astype(dtype))
            append("offsets.bin", ends)
            if masks := [mask for _, mask in batch if mask is not None]:
                append("masks.bin", np.concatenate(masks))
            documents, tokens = documents + len(batch), int(ends[-1])
        if not documents:
            raise corpus.empty_error()
        tokenizer.save(folder, with_sentencepiece=True)
        manifest = {
            "format_version": FORMAT_VERSION,
            "kind": corpus.kind,
            "documents": documents,
            "tokens": tokens,
            "dtype": dtype,
            "fingerprint": json_digest([tokenizer.fingerprint, *(d.hexdigest() for d in digests.values())])[:16],
            "tokenizer_fingerprint": tokenizer.fingerprint,
            "source_key": source_key,
            "records": dict(corpus.styles),
            "counts": dict(corpus.counts),
            "notes": corpus.notes(),
        }
        write_json(folder / MANIFEST, manifest)
    return TokenStore(path)


def _batches(documents: Iterable[tuple[str, Any]]) -> Iterator[list[tuple[str, Any]]]:
    batch, size = [], 0
    for place, document in documents:
        batch.append((place, document))
        size += 100 + len(document if isinstance(document, str) else json.dumps(document.messages, ensure_ascii=False))
        if size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encoded_batches(corpus: Corpus, tokenizer: Tokenizer) -> Iterator[list[Encoded]]:
    chat: ChatFormat | None = None
    for batch in _batches(corpus.documents("tokenising")):
        if corpus.kind == "text":
            yield [(ids, None) for ids in tokenizer.encode_documents([text for _, text in batch])]
            continue
        chat = chat or ChatFormat(tokenizer)
        rendered = []
        for place, conversation in batch:
            try:
                rendered.append(chat.render(conversation))
            except BadRecord as problem:
                corpus.reject(place, problem)
        if rendered:
            yield list(chat.encode(rendered))
