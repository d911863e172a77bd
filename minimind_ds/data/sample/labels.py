"""Conversations whose replies are labels, as the rows of a table have them."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import dataclass

import numpy as np

from minimind_ds.config.batch import IGNORE
from minimind_ds.config.labels import folded_label
from minimind_ds.data.sample.examples import Conversations, Ids, Segment
from minimind_ds.data.sample.packing import Piece
from minimind_ds.data.store.token_store import TokenStore

MAX_LABELS = 1000
Tokens = tuple[int, ...]


@dataclass(frozen=True)
class LabelTable:
    """A store's conversations, each of which ends in one of `names`."""

    names: list[str]  # the commonest first, each as it is most often spelt
    tokens: list[Tokens]  # of each name, with the token that closes a reply
    classes: Ids  # [examples]: each one's place in `names`
    respelt: Ids  # the examples that spell their label otherwise
    # How many tokens all prompts begin with and end with: the chat template, and any instruction.
    opening: int
    closing: int

    @property
    def counts(self) -> Ids:
        """The rows of each class."""
        return np.bincount(self.classes)


def prompt_and_reply(store: TokenStore, example: int) -> tuple[list[int], Tokens] | None:
    """Returns None unless the conversation has exactly one reply. That ends in the token that closes it."""
    span = store.span_of(example)
    tokens, targets = store.tokens[span].tolist(), np.flatnonzero(store.masks[span])
    if len(targets) < 2 or targets[-1] - targets[0] >= len(targets):
        return None
    return tokens[: targets[0]], tuple(tokens[targets[0] : targets[-1] + 1])


def _shared_start(first: list[int], second: list[int]) -> list[int]:
    return first[: len(os.path.commonprefix([first, second]))]  # type: ignore[type-var, list-item]


def label_table(store: TokenStore) -> LabelTable | None:
    """Returns None unless each record has one reply, and there are 2 to MAX_LABELS different ones."""
    if store.kind != "chat":
        return None
    numbers: dict[Tokens, int] = {}
    replies = np.zeros(store.examples, np.int64)
    opening: list[int] = []
    closing: list[int] = []  # backwards
    for example in range(store.examples):
        if (parts := prompt_and_reply(store, example)) is None:
            return None
        prompt, reply = parts
        replies[example] = numbers.setdefault(reply, len(numbers))
        if len(numbers) > MAX_LABELS:
            return None
        opening = _shared_start(opening, prompt) if example else prompt
        closing = _shared_start(closing, prompt[::-1]) if example else prompt[::-1]

    spellings, counts = list(numbers), np.bincount(replies)
    texts = [store.tokenizer.decode(list(reply[:-1])) for reply in spellings]
    usual: dict[str, int] = {}  # each label's commonest spelling
    rows: Counter[str] = Counter()
    for number in np.argsort(-counts, kind="stable").tolist():
        usual.setdefault(label := folded_label(texts[number]), number)
        rows[label] += counts[number]
    if len(rows) < 2:
        return None
    places = {label: place for place, (label, _) in enumerate(rows.most_common())}
    chosen = [usual[label] for label in places]
    classes = np.array([places[folded_label(text)] for text in texts])[replies]
    names, tokens = [texts[number] for number in chosen], [spellings[number] for number in chosen]
    return LabelTable(names, tokens, classes, np.flatnonzero(~np.isin(replies, chosen)), len(opening), len(closing))


class LabelledRows(Conversations):
    """Each row has its label as that is most often spelt."""

    def __init__(
        self,
        store: TokenStore,
        max_seq_len: int,
        table: LabelTable,
        only: Ids | None = None,
        without: Ids | None = None,
    ) -> None:
        super().__init__(store, max_seq_len, only, without)
        self.table = table
        self._respelt: dict[int, Segment] = {}
        for example in table.respelt[self._includes(table.respelt)].tolist():
            parts, label = prompt_and_reply(store, example), table.tokens[table.classes[example]]
            if parts and self._lengths[example] and len(parts[0]) + len(label) - 1 <= max_seq_len:
                tokens = np.array([*parts[0], *label], np.int64)
                self._respelt[example] = Segment(tokens[:-1], np.append(np.full(len(parts[0]) - 1, IGNORE), label))
                self.targets += len(label) - int(self._targets[example])
                self._lengths[example], self._targets[example] = len(tokens) - 1, len(label)

    def read(self, piece: Piece) -> list[Segment]:
        """A row is read whole, whatever length a transform has planned for it."""
        if piece.example in self._respelt:
            return [self._respelt[piece.example]]
        return super().read(Piece(piece.example, 0, int(self._lengths[piece.example])))
