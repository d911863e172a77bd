"""The rewards that --reward knows by name. Each gives a reply from 0 to 1."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from typing import Any

from minimind_ds.errors import InputError, suggestion

ANSWER_COLUMNS = (
    "gt",
    "ground_truth",
    "reward_model",
    "answer",
    "solution",
    "output",
    "response",
    "completion",
    "target",
)
PLACEHOLDERS = ("空", "无")  # MiniMind's prompts end in such a reply, which stands for none
# A minus that follows a digit is a subtraction, and no sign.
NUMBER = re.compile(r"(?:(?<![\d)])-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:/\d+)?")
LONE_CAPITAL = re.compile(r"(?<![A-Za-z])[A-Z](?![A-Za-z'])")
MARKED_ANSWER = re.compile(r"####\s*([^\n]+)|\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}|<answer>([^<]*)</answer>")
THOUGHT_THEN_ANSWER = re.compile(r"\s*(<think>)?(?P<thought>.*)</think>(?P<answer>.*)", re.DOTALL)
WORD = re.compile(r"[\u2e80-\u9fff]|[^\W\u2e80-\u9fff]+")  # a Chinese character counts as one


def _texts(completions: list[Any]) -> list[str]:
    return [one if isinstance(one, str) else one[0]["content"] for one in completions]


def expected_answers(columns: dict[str, Any], takes_blanks: bool = False) -> list[str]:
    """What one record gives as the right answer: several strings, if its field is a list."""
    folded = {name.strip().lower(): value for name, value in columns.items() if value is not None}
    for name in ANSWER_COLUMNS:
        value = folded.get(name)
        if isinstance(value, dict):
            answers = expected_answers(value, takes_blanks)
        else:
            given = [] if value in (None, "") else value if isinstance(value, list) else [value]
            answers = [_final_part(str(one)) for one in given if takes_blanks or not _is_blank(one, name)]
        if answers:
            return answers
    return []


def _is_blank(value: Any, column: str) -> bool:
    text = _final_part(str(value))
    return value is None or text.lower() in ("", "nan") or (column == "completion" and text in PLACEHOLDERS)


def _final_part(text: str) -> str:
    """What follows a thought. If that marks its answer, as GSM8K does, only the answer."""
    text = unicodedata.normalize("NFKC", text).replace("\u2212", "-").rpartition("</think>")[2]
    text = text.partition("<think>")[0]  # a thought that was cut off before it closed
    marked = MARKED_ANSWER.findall(text)
    return ("".join(marked[-1]) if marked else text).strip()


def _value(number: str) -> Decimal | str:
    return number if "/" in number else Decimal(number.replace(",", ""))


def _is_right(reply: str, expected: str, alone: bool) -> bool:
    """A lone number or letter must be the reply's last, or listing many would win. Words need only be in it."""
    final = _final_part(reply)
    if number := NUMBER.fullmatch(expected.rstrip("% .").lstrip("$ ")):
        numbers = NUMBER.findall(final)
        return _value(number[0]) in map(_value, numbers[-1:] if alone else numbers)
    if alone and LONE_CAPITAL.fullmatch(expected):  # the letter of a choice
        return LONE_CAPITAL.findall(final)[-1:] == [expected]
    return re.search(rf"(?<![a-z0-9]){re.escape(expected.casefold())}(?![a-z0-9])", final.casefold()) is not None


def answer(completions: list[Any], **columns: list[Any]) -> list[float]:
    """1 for the right final answer. Where a record lists several, the share of them that the reply has."""
    expected = expected_answers({name: values[0] for name, values in columns.items() if isinstance(values, list)})
    return [
        sum(_is_right(text, one, len(expected) == 1) for one in expected) / max(1, len(expected))
        for text in _texts(completions)
    ]


def think(completions: list[Any], **columns: Any) -> list[float]:
    """1 for a thought that is closed once and followed by an answer. The template may have opened it."""

    def is_well_formed(text: str) -> bool:
        parts = THOUGHT_THEN_ANSWER.fullmatch(text)
        return parts is not None and all(part.strip() and "think>" not in part for part in parts.groupdict().values())

    return [float(is_well_formed(text)) for text in _texts(completions)]


def no_repetition(completions: list[Any], **columns: Any) -> list[float]:
    """The share of the reply's runs of three words that are new. An empty reply gets 0."""

    def share(text: str) -> float:
        words = WORD.findall(text.casefold())
        trigrams = list(zip(words, words[1:], words[2:], strict=False))
        return len(set(trigrams)) / len(trigrams) if trigrams else float(bool(words))

    return [share(text) for text in _texts(completions)]


def length(shortest: int, longest: int, completions: list[Any], **columns: Any) -> list[float]:
    """1 within that range of characters. Outside it falls off, so that nearer replies are still better."""
    sizes = [len(text.strip()) for text in _texts(completions)]
    return [size / shortest if size < shortest else min(1.0, longest / max(1, size)) for size in sizes]


BY_NAME: dict[str, Callable[..., list[float]]] = {"answer": answer, "think": think, "no-repetition": no_repetition}


def named(name: str) -> Callable[..., list[float]]:
    """One of BY_NAME, or length:MIN-MAX."""
    if (span := re.fullmatch(r"length:(\d{1,9})-(\d{1,9})", name)) and int(span[1]) <= int(span[2]):
        return partial(length, int(span[1]), int(span[2]))
    if name not in BY_NAME:
        known = f"{', '.join(BY_NAME)}, length:MIN-MAX or FILE.py:FUNCTION"
        raise InputError(f"--reward takes {known}, not {name}{suggestion(name, BY_NAME)}")
    return BY_NAME[name]
