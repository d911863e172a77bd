"""Where a record has its right answer."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from minimind_ds.rewards.checker import Expected, expected_of

ANSWER_COLUMNS = (
    *("gt", "ground_truth", "reward_model", "answer", "solution"),
    *("output", "response", "completion", "target"),
)
PLACEHOLDERS = ("空", "无")  # MiniMind's prompts end in such a reply, which stands for none


def _given(columns: dict[str, Any]) -> Iterator[tuple[str, list[Any]]]:
    """Each field that may hold the answer, with its values."""
    folded = {name.strip().lower(): value for name, value in columns.items() if value not in (None, "", [])}
    for name in filter(folded.__contains__, ANSWER_COLUMNS):
        if isinstance(value := folded[name], dict):
            yield from _given(value)
        else:
            yield name, value if isinstance(value, list) else [value]


def has_answer_field(columns: dict[str, Any]) -> bool:
    """Even a blank one."""
    return any(_given(columns))


def expected_answers(columns: dict[str, Any]) -> list[Expected]:
    """What one record gives as the right answer: several, if its field is a list."""
    for name, values in _given(columns):
        texts = [str(value) for value in values if value is not None]
        none = ("nan", *PLACEHOLDERS) if name == "completion" else ("nan",)
        if answers := list(filter(None, (expected_of(text) for text in texts if text.strip().lower() not in none))):
            return answers
    return []
