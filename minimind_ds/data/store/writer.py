"""Tokenise a corpus into a new store."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from minimind_ds.data.read.corpus import READER_VERSION, Corpus
from minimind_ds.data.read.documents import conversations_of
from minimind_ds.data.read.formats import BadRecord
from minimind_ds.data.store.checksums import file_checksums
from minimind_ds.data.store.token_store import ARRAYS, CHECKSUMS, MANIFEST, Manifest, fingerprint_of
from minimind_ds.data.tokenize.chat import ChatFormat, Rendered
from minimind_ds.data.tokenize.chat_audit import ChatAudit
from minimind_ds.data.tokenize.tokenizer import Tokenizer
from minimind_ds.files import atomic_folder, write_json

BATCH_CHARACTERS = 500_000
NO_MASK = np.zeros(0, np.bool_)
Batch = list[tuple[str, Any]]  # documents, each with where it stands
Encoded = tuple[NDArray[np.int32], NDArray[np.bool_]]  # a document's ids, and which are targets
Encoder = Callable[[Batch], list[Encoded]]


def _text_encoder(corpus: Corpus, tokenizer: Tokenizer) -> Encoder:
    return lambda batch: [(ids, NO_MASK) for ids in tokenizer.encode_documents([text for _, text in batch])]


def _chat_encoder(corpus: Corpus, tokenizer: Tokenizer) -> Encoder:
    audit = ChatAudit(ChatFormat(tokenizer))

    def rendered(batch: Batch) -> Iterator[Rendered]:
        for place, document in batch:
            try:
                sides = [audit.render(conversation) for conversation in conversations_of(document)]
            except BadRecord as problem:
                corpus.reject(place, problem)
                continue
            for _, losses in sides:
                corpus.tally.count_turns(losses, place)
            texts = [text for text, _ in sides if text]
            if len(texts) == len(sides):  # a pair is stored whole or not at all
                yield from texts
            else:
                corpus.tally.count("template", place)

    return lambda batch: audit.chat.encode(list(rendered(batch)))


def write_store(path: Path, corpus: Corpus, tokenizer: Tokenizer, source_key: str, sources: list[str]) -> None:
    """`source_key` lets the cache tell later whether the store is still current."""
    dtype: Literal["<u2", "<u4"] = "<u2" if tokenizer.size <= 1 << 16 else "<u4"
    with atomic_folder(path) as folder:
        documents, tokens, unknown = _write_arrays(folder, _encoded_batches(corpus, tokenizer), dtype, tokenizer)
        if not documents or corpus.kind is None:
            raise corpus.empty_error()
        (folder / CHECKSUMS).write_bytes(b"".join(file_checksums(folder / name) for name in ARRAYS))
        tokenizer.save(folder, with_sentencepiece=True)
        notes = corpus.tally.notes()
        if unknown:
            notes.append(
                f"{unknown / tokens:.1%} of the tokens ({unknown:,}) are {tokenizer.decode([tokenizer.unknown_id])}: "
                "the tokenizer cannot spell that text. Choose one that knows its script, or that falls back to bytes."
            )
        if tokenizer.drops_unknown_text:
            notes.append(
                "this tokenizer leaves out every character that it does not know. Look at the text with "
                "`prepare --show 3`, or choose a tokenizer that falls back to bytes."
            )
        manifest = Manifest(
            kind=corpus.kind,
            documents=documents,
            tokens=tokens,
            dtype=dtype,
            fingerprint=fingerprint_of(folder, tokenizer.fingerprint),
            tokenizer_fingerprint=tokenizer.fingerprint,
            source_key=source_key,
            sources=sources,
            records=corpus.tally.styles,
            counts=corpus.tally.counts,
            notes=notes,
            reader_version=READER_VERSION,
            has_checksums=True,
            remarks=corpus.tally.remarks(),
            not_trained=corpus.tally.not_trained(),
        )
        write_json(folder / MANIFEST, manifest.model_dump())


def _write_arrays(
    folder: Path, batches: Iterable[list[Encoded]], dtype: str, tokenizer: Tokenizer
) -> tuple[int, int, int]:
    """Returns the numbers of documents, of tokens, and of unknown tokens."""
    documents = tokens = unknown = 0
    with ExitStack() as stack:
        tokens_file, offsets_file, masks_file = (stack.enter_context((folder / name).open("wb")) for name in ARRAYS)
        offsets_file.write(np.zeros(1, "<i8").data)
        for batch in filter(None, batches):
            ids = np.concatenate([ids for ids, _ in batch])
            ends = tokens + np.cumsum([len(ids) for ids, _ in batch], dtype="<i8")
            tokens_file.write(ids.astype(dtype).data)
            offsets_file.write(ends.data)
            masks_file.write(np.concatenate([mask for _, mask in batch]).data)
            documents += len(batch)
            tokens += len(ids)
            unknown += int(np.count_nonzero(ids == tokenizer.unknown_id))
    return documents, tokens, unknown


def _batches(documents: Iterable[tuple[str, Any]]) -> Iterator[Batch]:
    batch, size = [], 0
    for place, document in documents:
        batch.append((place, document))
        if isinstance(document, str):
            size += 100 + len(document)
        else:
            size += 100 + len(json.dumps([side.messages for side in conversations_of(document)], ensure_ascii=False))
        if size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encoded_batches(corpus: Corpus, tokenizer: Tokenizer) -> Iterator[list[Encoded]]:
    encode: Encoder | None = None
    for batch in _batches(corpus.documents("tokenising")):
        # The first document has decided the kind.
        encode = encode or (_text_encoder if corpus.kind == "text" else _chat_encoder)(corpus, tokenizer)
        yield encode(batch)
