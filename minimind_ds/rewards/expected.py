"""Where a record has its right answer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from minimind_ds.data.read.corpus import Corpus
from minimind_ds.data.read.documents import PromptRecord
from minimind_ds.data.read.formats import BadRecord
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


def expected_answers(columns: dict[str, Any]) -> list[Expected]:
    """What one record gives as the right answer: several, if its field is a list."""
    for name, values in _given(columns):
        texts = [str(value) for value in values if value is not None]
        none = ("nan", *PLACEHOLDERS) if name == "completion" else ("nan",)
        if answers := list(filter(None, (expected_of(text) for text in texts if text.strip().lower() not in none))):
            return answers
    return []


NO_ANSWER = (
    f"--reward answer needs the right answer in one of the fields {', '.join(ANSWER_COLUMNS)}, and a blank or a "
    "placeholder is none. For another field, pass --reply-template '{FIELD}'"
)


def usable_prompts(
    corpus: Corpus, rewards: Sequence[str], tools: Sequence[Any], activity: str | None
) -> Iterator[PromptRecord]:
    """One at a time. A record that has no tools of its own is shown `tools`."""
    found = False
    for _, record in corpus.documents(activity):
        assert isinstance(record, PromptRecord)
        if "answer" in rewards and not expected_answers(record.columns):
            corpus.reject(record.place, BadRecord(NO_ANSWER))
            continue
        found = True
        yield replace(
            record, conversation=replace(record.conversation, tools=record.conversation.tools or list(tools) or None)
        )
    if not found:
        raise corpus.empty_error()
