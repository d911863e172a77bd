"""Train a lossless SentencePiece BPE on a bounded sample of a corpus."""

from __future__ import annotations

import heapq
import io
import json
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator

import sentencepiece

from minimind_ds.data.read.documents import Document, conversations_of, texts_of
from minimind_ds.data.tokenize.tokenizer import TURN_END, TURN_START, Tokenizer, from_sentencepiece

SAMPLE_CHARACTERS = 10_000_000
PASSAGE_CHARACTERS = 2000
RESERVED = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
# The frame of every tool's schema and call, which a corpus of plain text would leave to be spelt letter by letter.
TOOL_WORDS = [
    *('{"type":', '{"name":', '▁{"type":', '▁{"name":', '▁"function",', '▁"function":', '▁"description":'),
    *('▁"parameters":', '▁"object",', '▁"properties":', '▁"string",', '▁"required":', '▁"arguments":'),
    *('▁"calculator",', '▁{"expression":'),
]
MIN_VOCABULARY_FOR_TOOL_WORDS = 1024
# What a chat template writes. These go into the sample: as reserved tokens they would cut words such as "users" apart.
TEMPLATE_WORDS = "system\nuser\nassistant\nTools"
# 256 byte tokens, the reserved ones, and pad, BOS, EOS and unknown.
FIXED_TOKENS = 256 + len(RESERVED) + 4
MIN_VOCABULARY = FIXED_TOKENS + 32


def _tool_texts(document: Document) -> list[str]:
    """A conversation's tools and calls, as chat templates write them."""
    conversations = [] if isinstance(document, str) else conversations_of(document)
    calls = [call["function"] for one in conversations for turn in one.messages for call in turn.get("tool_calls", [])]
    tools = [tool for one in conversations for tool in one.tools or []]
    return [json.dumps(value, ensure_ascii=False) for value in tools + calls]


def _passages(documents: Iterable[Document]) -> Iterator[str]:
    for document in documents:
        for text in texts_of(document) + _tool_texts(document):
            for start in range(0, len(text), PASSAGE_CHARACTERS):
                yield text[start : start + PASSAGE_CHARACTERS]


def sample(documents: Iterable[Document], limit: int = SAMPLE_CHARACTERS) -> list[str]:
    """The passages with the highest hashes: spread over the whole corpus, and the same every time."""
    kept: list[tuple[int, str]] = []
    size = 0
    for number, passage in enumerate(_passages(documents)):
        heapq.heappush(kept, (zlib.crc32(passage.encode(), number), passage))
        size += len(passage)
        while size > limit:
            size -= len(heapq.heappop(kept)[1])
    return [passage for _, passage in sorted(kept)]


def train_tokenizer(documents: Iterable[Document], vocabulary_size: int) -> Tokenizer:
    """The result has at most `vocabulary_size` tokens."""
    passages = sample(documents)
    tool_words = TOOL_WORDS if vocabulary_size >= MIN_VOCABULARY_FOR_TOOL_WORDS else []
    if tool_words:
        passages += [TEMPLATE_WORDS] * (2 + len(passages) // 20)
    counts: Counter[str] = Counter()
    for passage in passages:
        counts.update(passage)
    # SentencePiece gives every character it sees a token. Rare ones are left to the byte tokens, so that
    # half of the free vocabulary remains for merges whatever the script.
    common = [c for c, count in counts.most_common((vocabulary_size - FIXED_TOKENS) // 2) if count > 1]
    known = re.compile(f"[{re.escape(''.join(c for c in common if c not in chr(0) + '▁▅'))} ]+")
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a a", *(run for passage in passages for run in known.findall(passage))]),
        model_writer=model,
        model_type="bpe",
        vocab_size=vocabulary_size,
        hard_vocab_limit=False,
        character_coverage=1.0,
        byte_fallback=True,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        split_digits=True,
        max_sentence_length=4 * PASSAGE_CHARACTERS + 1,
        # As in MiniMind, a document and a chat turn open and close with the same two tokens.
        pad_id=0,
        pad_piece="<|endoftext|>",
        bos_id=1,
        bos_piece=TURN_START,
        eos_id=2,
        eos_piece=TURN_END,
        unk_id=3,
        user_defined_symbols=RESERVED + tool_words,
        minloglevel=2,
    )
    return from_sentencepiece(model.getvalue(), "the trained tokenizer")
