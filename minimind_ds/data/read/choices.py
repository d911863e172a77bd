"""Test items with one right choice: multiple-choice questions, minimal pairs (BLiMP), causes and effects (XCOPA)."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from minimind_ds.config.settings import ReadSettings
from minimind_ds.data.read.corpus import Corpus
from minimind_ds.data.read.fields import Fields, as_list, as_words
from minimind_ds.data.read.formats import BadRecord
from minimind_ds.data.read.listing import Selection
from minimind_ds.data.read.options import LETTERS
from minimind_ds.errors import InputError

MAX_ITEMS = 200_000
CHINESE = re.compile("[\u4e00-\u9fff]")
CONNECTORS = {"cause": (" because ", "，因为"), "effect": (" therefore ", "，所以")}  # English, Chinese


class Item(NamedTuple):
    """Without a question, each choice is a whole text, and the right one should be the likeliest."""

    question: str
    choices: list[str]
    right: int


def read_items(name: str, settings: ReadSettings) -> list[Item]:
    """Reads them from a file in any of the formats that training reads."""
    # A table's header is found by a column that it must have.
    corpus, items = (
        Corpus([name], settings, Selection("test"), table_columns=["sentence_good", "premise", "question"]),
        [],
    )
    for place, value in corpus.raw_records():
        try:
            items.append(_item(Fields(value, "a test item")))
        except BadRecord as problem:
            corpus.reject(place, problem)
        if len(items) > MAX_ITEMS:
            raise InputError(f"{name} has over {MAX_ITEMS:,} items. Give a part of them.")
    if not items:
        raise InputError(f"{name} holds no test items")
    if len({bool(item.question) for item in items}) > 1:
        raise InputError(f"{name} mixes questions with items that have none. Put them in separate files.")
    return items


def _text(record: Fields, name: str) -> str:
    if not (text := as_words(record.take(name), f"'{name}'").strip()):
        raise BadRecord(f"'{name}' is missing or empty")
    return text


def _item(record: Fields) -> Item:
    if record.has("sentence_good"):
        # The bad one first, so that a tie counts as wrong.
        return Item("", [_text(record, "sentence_bad"), _text(record, "sentence_good")], 1)
    if record.has("premise"):
        return _cause_or_effect(record)
    if not record.has("question"):
        raise BadRecord("a test item needs question, choices and answer; or sentence_good and sentence_bad")
    listed = as_list(record.take("choices", "options"), "'choices'")
    lettered = [letter for letter in LETTERS if record.has(letter.lower())]
    choices = [as_words(choice, "a choice") for choice in listed] or [_text(record, one.lower()) for one in lettered]
    if len(choices) < 2 or not all(choice.strip() for choice in choices):
        raise BadRecord("a question needs two or more choices that are not empty: as 'choices', or as A, B and so on")
    answer = record.take("answer", "label")
    if not listed and isinstance(answer, str) and answer.strip().upper() in lettered:  # also if a choice is that letter
        return Item(_text(record, "question"), choices, lettered.index(answer.strip().upper()))
    return Item(_text(record, "question"), choices, _right(answer, choices))


def _cause_or_effect(record: Fields) -> Item:
    premise, relation = _text(record, "premise"), _text(record, "question").lower()
    if relation not in CONNECTORS:
        raise BadRecord(f"beside a premise, 'question' must be cause or effect, not {relation[:40]!r}")
    opening = premise.rstrip(".。") + CONNECTORS[relation][bool(CHINESE.search(premise))]
    choices = [_text(record, name) for name in ("choice1", "choice2")]
    sentences = [
        opening + (choice if choice.startswith("I ") else choice[0].lower() + choice[1:]) for choice in choices
    ]
    return Item("", sentences, _right(record.take("label", "answer"), choices))


def _right(answer: Any, choices: list[str]) -> int:
    """A number counts from 0. Text is a choice itself, or its letter, or that number."""
    if type(answer) in (int, float) and answer in range(len(choices)):
        return int(answer)
    text, letters = answer.strip() if isinstance(answer, str) else None, LETTERS[: len(choices)]
    namings = (choices, list(letters), list(letters.lower()), [str(number) for number in range(len(choices))])
    readings = {names.index(text) for names in namings if text is not None and text in names}
    if len(readings) > 1:
        raise BadRecord(
            f"the answer {text!r} is one choice's text, and another's letter or number. Give the number, unquoted"
        )
    if readings:
        return readings.pop()
    raise BadRecord(f"the answer {str(answer)[:40]!r} is no choice, nor its letter, nor its number from 0")
