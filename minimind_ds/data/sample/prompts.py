"""Prompts for reinforcement learning, which are held in memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from minimind_ds.config.kinds import Kind
from minimind_ds.data.read.corpus import Corpus
from minimind_ds.data.read.documents import PromptRecord
from minimind_ds.data.read.formats import BadRecord
from minimind_ds.data.sample.examples import SHOWN_PROMPT_TOKENS, Ids, SamplePrompt
from minimind_ds.data.sample.packing import Piece, Pieces, cut
from minimind_ds.data.tokenize.chat import ChatFormat
from minimind_ds.data.tokenize.tokenizer import Tokenizer
from minimind_ds.errors import InputError
from minimind_ds.files import json_digest

MAX_PROMPTS = 500_000
TokenisedPrompt = tuple[PromptRecord, Ids]


def tokenised(records: Iterable[PromptRecord], corpus: Corpus, chat: ChatFormat) -> list[TokenisedPrompt]:
    """Each of the corpus's `records`, with the tokens that ask for a reply to it."""
    records = list(itertools.islice(records, MAX_PROMPTS + 1))
    if len(records) > MAX_PROMPTS:
        raise InputError(f"{records[-1].place}: a run takes at most {MAX_PROMPTS:,} prompts. Give it a part of them.")
    prompts = []
    for record in records:
        corpus.on_progress()
        try:
            prompts.append((record, np.array(chat.prompt_ids(record.conversation.messages, record.conversation.tools))))
        except BadRecord as problem:
            corpus.reject(record.place, problem)
    # A function may count on a column that only some records have.
    names = {name for record in records for name in record.columns}
    for record in records:
        record.columns.update(dict.fromkeys(names - record.columns.keys()))
    return prompts


class Prompts:
    """Each prompt stands for a whole row, so a step of n rows is n prompts, however long their replies turn out."""

    kind: Kind = "prompts"
    dropped = 0

    def __init__(
        self, prompts: Sequence[TokenisedPrompt], max_seq_len: int, replies_each: int, longest_reply: int
    ) -> None:
        self._prompts = prompts
        self._longest_reply = longest_reply
        self._targets_each = replies_each * longest_reply  # the most that a prompt's replies can have together
        self.max_seq_len = max_seq_len
        self.count = self.slots = len(prompts)
        self.targets = self.count * self._targets_each
        self.fingerprint = json_digest([(tokens.tolist(), record.columns) for record, tokens in prompts])[:16]

    def tokens(self, number: int) -> list[int]:
        return list(self._prompts[number][1].tolist())

    def record(self, number: int) -> PromptRecord:
        return self._prompts[number][0]

    def ids(self, places: Ids) -> Ids:
        return places

    def lengths(self, ids: Ids) -> Ids:
        return np.full(len(ids), self.max_seq_len)

    def longest_segment(self) -> int:
        return max(len(tokens) for _, tokens in self._prompts) + self._longest_reply - 1

    def pieces_in(self, slots: Ids) -> Pieces:
        return cut(slots, self.lengths(slots), self.max_seq_len)

    def targets_of(self, pieces: Pieces) -> Ids:
        return np.full(len(pieces), self._targets_each)

    def sample_prompt(self, piece: Piece, tokenizer: Tokenizer) -> SamplePrompt:
        tokens = self.tokens(piece.example)
        return SamplePrompt(tokens, shown=tokens[-SHOWN_PROMPT_TOKENS:], stop_ids=ChatFormat(tokenizer).stop_ids)

    def warnings(self) -> list[str]:
        return []
