"""Tokenise a corpus into a new store."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from minimind_ds.data.read.corpus import READER_VERSION, Corpus
from minimind_ds.data.read.documents import conversations_of, texts_of
from minimind_ds.data.read.formats import BadRecord
from minimind_ds.data.store.checksums import file_checksums
from minimind_ds.data.store.token_store import ARRAYS, CHECKSUMS, MANIFEST, Manifest, fingerprint_of
from minimind_ds.data.tokenize.chat import ChatFormat, Rendered
from minimind_ds.data.tokenize.chat_audit import ChatAudit
from minimind_ds.data.tokenize.tokenizer import Tokenizer
from minimind_ds.errors import name_some
from minimind_ds.files import atomic_folder, write_json

BATCH_CHARACTERS = 500_000
MAX_UNKNOWN_SHARE = 0.001
LOST = {"lost tool call": "tool calls", "lost reasoning": "reasoning", "lost content": "text", "lost tools": "tools"}
NO_MASK = np.zeros(0, np.bool_)
Batch = list[tuple[str, Any]]  # documents, each with where it stands
Encoded = tuple[NDArray[np.int32], NDArray[np.bool_]]  # a document's ids, and which are targets


def _one_batch_ahead(
    batches: Iterator[Batch], prepare: Callable[[Batch], list[Any]], encode: Callable[[list[Any]], list[Encoded]]
) -> Iterator[tuple[Batch, list[Encoded]]]:
    """Reads and prepares each batch while the other cores encode the one before."""
    with ThreadPoolExecutor(1) as thread:
        started = ((batch, thread.submit(encode, prepare(batch))) for batch in batches)
        for (batch, encoding), _ in pairwise(chain(started, [([], Future())])):
            yield batch, encoding.result()


def _rendered(batch: Batch, corpus: Corpus, audit: ChatAudit) -> Iterator[Rendered]:
    for place, document in batch:
        try:
            sides = [audit.render(conversation) for conversation in conversations_of(document)]
        except BadRecord as problem:
            corpus.reject(place, problem)
            continue
        for _, losses in sides:
            corpus.tally.count_turns(losses, place)
            for loss in filter(LOST.__contains__, losses):
                corpus.refuse(
                    place,
                    f"the chat template does not write this conversation's {LOST[loss]}. Start from a model whose "
                    "template does, or take that out of the data",
                )
        texts = [text for text, _ in sides if text]
        if len(texts) == len(sides):  # a pair is stored whole or not at all
            yield from texts
        else:
            corpus.tally.count("template", place)


def write_store(path: Path, corpus: Corpus, tokenizer: Tokenizer, source_key: str, sources: list[str]) -> None:
    """`source_key` lets the cache tell later whether the store is still current."""
    dtype: Literal["<u2", "<u4"] = "<u2" if tokenizer.size <= 1 << 16 else "<u4"
    with atomic_folder(path) as folder:
        documents, tokens = _write_arrays(folder, _encoded_batches(corpus, tokenizer), dtype)
        if not documents or corpus.kind is None:
            raise corpus.empty_error()
        (folder / CHECKSUMS).write_bytes(b"".join(file_checksums(folder / name) for name in ARRAYS))
        tokenizer.save(folder, with_sentencepiece=True)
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
            notes=corpus.tally.warnings(),
            reader_version=READER_VERSION,
            has_checksums=True,
            remarks=corpus.tally.notes(),
            not_trained=corpus.tally.not_trained(),
        )
        write_json(folder / MANIFEST, manifest.model_dump())


def _write_arrays(folder: Path, batches: Iterable[list[Encoded]], dtype: str) -> tuple[int, int]:
    """Returns the numbers of documents and of tokens."""
    documents = tokens = 0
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
    return documents, tokens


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


def _with_tokens(corpus: Corpus, tokenizer: Tokenizer) -> Iterator[tuple[Batch, list[Encoded]]]:
    batches = _batches(corpus.documents("tokenising"))
    if (first := next(batches, None)) is None:
        return
    batches = chain([first], batches)
    if corpus.kind == "text":  # the first document has decided that
        yield from _one_batch_ahead(
            batches,
            prepare=lambda batch: [text for _, text in batch],
            encode=lambda texts: [(ids, NO_MASK) for ids in tokenizer.encode_documents(texts)],
        )
    else:
        audit = ChatAudit(ChatFormat(tokenizer))
        yield from _one_batch_ahead(batches, lambda batch: list(_rendered(batch, corpus, audit)), audit.chat.encode)


def _encoded_batches(corpus: Corpus, tokenizer: Tokenizer) -> Iterator[list[Encoded]]:
    tokens = unknown = 0
    for batch, encoded in _with_tokens(corpus, tokenizer):
        yield encoded
        tokens += sum(len(ids) for ids, _ in encoded)
        unknown += sum(int(np.count_nonzero(ids == tokenizer.unknown_id)) for ids, _ in encoded)
        if tokenizer.drops_unknown_text:
            characters = Counter("".join(text for _, document in batch for text in texts_of(document)))
            unknown += sum(count for one, count in characters.items() if one.strip() and not len(tokenizer.encode(one)))
    if unknown:
        fault = (
            f"the tokenizer cannot spell {unknown / tokens:.1%} of the text ({unknown:,} times), which is lost. Choose "
            "one that knows its script, or that falls back to bytes"
        )
        if unknown > MAX_UNKNOWN_SHARE * tokens:
            corpus.refuse(name_some(list(map(str, corpus.files))), fault)
        else:
            corpus.tally.other_warnings.append(fault)
