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
COLUMN_PREFIXES = ("", "option", "option_", "option ", "choice", "choice_", "op", "选项")


def _lettered_columns(record: Fields) -> dict[str, str]:
    """The name of each option's column, by its letter or its number."""
    for prefix, marks in itertools.product(COLUMN_PREFIXES, (string.ascii_lowercase, "123456789")):
        if record.has(prefix + marks[1]) and (prefix or marks[0] == "a"):
            own = list(itertools.takewhile(record.has, (prefix + mark for mark in marks)))
            # Columns a, b and c may also be a sum's numbers, so then the answer must be among the letters.
            answer = set(re.findall(r"\w", str(record.peek("answer") or "").lower()))
            if len(own) > 1 and (prefix or len(own) > 3 or (answer and answer <= set(own))):
                return {name[-1].upper(): name for name in own}
    return {}


def has_options(record: Fields) -> bool:
    """Options come as a list, or in the columns A, B and so on."""
    return record.has(*LIST_FIELDS) or bool(_lettered_columns(record))


def _listed(record: Fields) -> Any:
    value = record.take(*LIST_FIELDS)
    # A table's cell holds a list as JSON.
    return parsed if isinstance(value, str) and isinstance(parsed := parse_json(value), list | dict) else value


def option_lines(record: Fields) -> list[str]:
    """Each option after its letter."""
    listed = _listed(record) or {letter: record.take(name) for letter, name in _lettered_columns(record).items()}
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
    if type(answer) is not int or not isinstance(listed, list):
        return None
    if answer in listed:
        raise BadRecord(f"the answer {answer} could be an option or an option's number. Give the option's letter")
    if answer not in range(min(len(listed), len(LETTERS))):
        if str(answer) in listed:
            return None
        raise BadRecord(f"the answer {answer} is no option's number from 0. If the file counts from 1, give letters")
    return LETTERS[answer]
