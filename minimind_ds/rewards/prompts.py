"""Prompt files, as GRPO, `generate` and `eval` all read them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from minimind_ds.data.read.corpus import Corpus
from minimind_ds.data.read.documents import PromptRecord
from minimind_ds.data.read.formats import BadRecord
from minimind_ds.rewards.expected import ANSWER_COLUMNS, expected_answers, has_answer_field

NO_ANSWER = (
    f"--reward answer needs the right answer in one of the fields {', '.join(ANSWER_COLUMNS)}, and a blank or a "
    "placeholder is none. For another field, pass --reply-template '{FIELD}'"
)


def usable_prompts(
    corpus: Corpus, rewards: Sequence[str], tools: Sequence[Any], activity: str | None
) -> Iterator[PromptRecord]:
    """One at a time. A record that has no tools of its own is shown `tools`."""
    # A run that began when a blank passed for an answer must resume on the same prompts.
    has_answer = expected_answers if corpus.reader_version >= 3 else has_answer_field
    found = False
    for _, record in corpus.documents(activity):
        assert isinstance(record, PromptRecord)
        if "answer" in rewards and not has_answer(record.columns):
            corpus.reject(record.place, BadRecord(NO_ANSWER))
            continue
        found = True
        yield replace(
            record, conversation=replace(record.conversation, tools=record.conversation.tools or list(tools) or None)
        )
    if not found:
        raise corpus.empty_error()
