"""A multiple-choice question's options, which belong in its prompt."""

from __future__ import annotations

import itertools
import re
import string
from typing import Any

from minimind_ds.data.read.fields import Fields, as_words
from minimind_ds.data.read.formats import BadRecord, parse_json

LETTERS = string.ascii_uppercase
LIST_FIELDS = ("choices", "options")


def _lettered_columns(record: Fields) -> list[str]:
    """Columns a, b and c may also be a sum's numbers, so the answer must be one of the letters."""
    letters = list(itertools.takewhile(record.has, string.ascii_lowercase))
    answer = str(record.peek("answer") or "").strip().lower()
    return letters if len(letters) > 1 and (set(answer) <= set(letters) if answer else len(letters) > 3) else []


def has_options(record: Fields) -> bool:
    """As a list, or in the columns A, B and so on."""
    return record.has(*LIST_FIELDS) or bool(_lettered_columns(record))


def _listed(record: Fields) -> Any:
    value = record.take(*LIST_FIELDS)
    # A table's cell holds a list as JSON.
    return parsed if isinstance(value, str) and isinstance(parsed := parse_json(value), list | dict) else value


def option_lines(record: Fields) -> list[str]:
    """Each option after its letter."""
    listed = _listed(record) or {letter.upper(): record.take(letter) for letter in _lettered_columns(record)}
    if isinstance(listed, dict) and isinstance(listed.get("text"), list):  # ARC's and CommonsenseQA's
        listed = dict(zip(listed.get("label") or LETTERS, listed["text"], strict=False))
    if isinstance(listed, list):
        if len(listed) > len(LETTERS):
            raise BadRecord(f"a question has over {len(LETTERS)} options. Put them into its prompt by a template")
        texts = [as_words(option, "an option") for option in listed]
        if all(re.match(rf"\(?{letter}[.)、．:：]", text) for letter, text in zip(LETTERS, texts, strict=False)):
            return texts
        listed = dict(zip(LETTERS, texts, strict=False))
    if not isinstance(listed, dict):
        return [as_words(listed, "the options")]
    return [f"{letter}. {as_words(option, 'an option')}" for letter, option in listed.items()]


def answer_letter(record: Fields) -> str | None:
    """If the answer is an option's number from 0, as in MMLU. The prompt shows only letters."""
    answer, listed = record.peek("answer"), _listed(record)
    is_number = type(answer) is int and isinstance(listed, list) and answer in range(min(len(listed), len(LETTERS)))
    return LETTERS[answer] if is_number else None
