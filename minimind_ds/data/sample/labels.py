"""Tell a table of labels from other conversations: its replies are a few short names that keep recurring."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

import numpy as np

from minimind_ds.data.sample.examples import Ids
from minimind_ds.data.sample.validation import evenly_spaced
from minimind_ds.data.store.token_store import TokenStore

MAX_LABELS, MAX_LABEL_CHARACTERS, MAX_LABEL_WORDS = 1000, 64, 6
# The share of rows whose reply occurs once is about the chance that a new row needs a new reply (Good and Turing).
MAX_UNSEEN_SHARE = 0.05
SAMPLED_ROWS = 500
WORD = re.compile(r"[\u4e00-\u9fff]{1,3}|[^\s\u4e00-\u9fff]+")
LIKE_A_SENTENCE = re.compile(r"[\n<{，]|\s.*[.!]$|...[。！]")
SHOUTING = re.compile(r"\b[A-Z]{2,}\b(?:[^A-Za-z]+[A-Z']+\b)+")  # one such word may be an abbreviation
# Fewer rows for validation could not tell two models apart, so a smaller table keeps all its rows for training.
MIN_HELD_OUT, MIN_ROWS_TO_HOLD_OUT, MIN_ROWS_OF_A_CLASS = 50, 1000, 10


@dataclass(frozen=True)
class LabelTable:
    """A store's conversations, each of which ends in one of `names`."""

    names: list[str]  # the commonest first
    classes: Ids  # [examples]: each one's place in `names`
    # How many tokens all prompts begin with and end with: the chat template, and any instruction.
    opening: int
    closing: int
    has_shouting: bool  # whether any notable share of the prompts has words in capitals

    def to_hold_out(self, usual: int) -> Ids:
        """Evenly spaced examples, in place of the `usual` number of them."""
        count = len(self.classes)
        return evenly_spaced(max(MIN_HELD_OUT, usual) if count >= MIN_ROWS_TO_HOLD_OUT else 0, count)

    def that_can_be_spared(self, examples: Ids) -> Ids:
        """Those whose class has enough others."""
        return examples[np.bincount(self.classes)[self.classes[examples]] >= MIN_ROWS_OF_A_CLASS]


def _prompt_and_reply(store: TokenStore, example: int) -> tuple[list[int], list[int]] | None:
    """None unless it has exactly one reply. That is given without the token that closes it."""
    span = store.span_of(example)
    tokens, targets = store.tokens[span].tolist(), np.flatnonzero(store.masks[span])
    if len(targets) < 2 or targets[-1] - targets[0] >= len(targets):
        return None
    return tokens[: targets[0]], tokens[targets[0] : targets[-1]]


def _shared_start(first: list[int], second: list[int]) -> list[int]:
    return first[: len(os.path.commonprefix([first, second]))]  # type: ignore[type-var, list-item]


def _is_a_name(reply: str) -> bool:
    is_short = len(reply) <= MAX_LABEL_CHARACTERS and len(WORD.findall(reply)) <= MAX_LABEL_WORDS
    return is_short and not LIKE_A_SENTENCE.search(reply)


def _are_worked_out(rows: list[tuple[str, str]]) -> bool:
    """Sums and words that are picked out of the prompt may recur too, but a new prompt can need a new one."""
    computed = sum(any(map(str.isdigit, prompt)) and any(map(str.isdigit, reply)) for prompt, reply in rows)
    copied = sum(len(reply) > 1 and reply.casefold() in prompt.casefold() for prompt, reply in rows)
    return max(computed, copied) > 0.8 * len(rows)


def find_labels(store: TokenStore) -> LabelTable | None:
    """None for any other data, which mostly shows in its first record."""
    if store.kind != "chat":
        return None
    decode = store.tokenizer.decode
    numbers: dict[tuple[int, ...], int] = {}
    classes = np.zeros(store.examples, np.int64)
    sampled: dict[int, list[int]] = {}
    every = max(1, store.examples // SAMPLED_ROWS)
    opening: list[int] = []
    closing: list[int] = []  # backwards
    for example in range(store.examples):
        if (parts := _prompt_and_reply(store, example)) is None:
            return None
        prompt, reply = parts[0], tuple(parts[1])
        if reply not in numbers and (len(numbers) == MAX_LABELS or not _is_a_name(decode(parts[1]))):
            return None
        classes[example] = numbers.setdefault(reply, len(numbers))
        opening = _shared_start(opening, prompt) if example else prompt
        closing = _shared_start(closing, prompt[::-1]) if example else prompt[::-1]
        if example % every == 0:
            sampled[example] = prompt
    counts, names = np.bincount(classes), [decode(list(reply)) for reply in numbers]
    if len(names) < 2 or np.count_nonzero(counts == 1) > MAX_UNSEEN_SHARE * store.examples:
        return None
    start, end = len(opening), len(closing)
    rows = [(decode(prompt[start : len(prompt) - end]), names[classes[example]]) for example, prompt in sampled.items()]
    if _are_worked_out(rows):
        return None
    order = np.argsort(-counts, kind="stable")
    has_shouting = sum(bool(SHOUTING.search(prompt)) for prompt, _ in rows) > 0.02 * len(rows)
    return LabelTable([names[place] for place in order], np.argsort(order)[classes], start, end, has_shouting)
