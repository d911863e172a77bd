"""Where a record has its right answer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from minimind_ds.data.read.corpus import Corpus
from minimind_ds.data.read.documents import PromptRecord
from minimind_ds.data.read.formats import BadRecord
from minimind_ds.rewards.checker import Expected, expected_of

ANSWER_COLUMNS = (
    *("gt", "ground_truth", "reward_model", "answer", "answers", "answerkey", "golden_answers", "solution"),
    *("output", "response", "completion", "target"),
)
# Within an object, these list the names of one answer: TriviaQA's, verl's and SQuAD's.
ALIAS_KEYS = ("value", "aliases", "target", "text")
PLACEHOLDERS = ("空", "无")  # MiniMind's prompts end in such a reply, which stands for none
CHECKERS = ("answer", "answer:any", "answer:all")  # the rewards that need a right answer
Needed = Literal["any", "all"]
NEEDED_BY_COLUMN: dict[str, Needed] = {"gt": "all", "golden_answers": "any"}
NO_ANSWER = (
    f"--reward answer needs the right answer in one of the fields {', '.join(ANSWER_COLUMNS)}, and a blank or a "
    "placeholder is none. For another field, pass --reply-template '{FIELD}'"
)
WHICH_LIST = (
    "the right answer is a list. If any one of its entries is right, pass --reward answer:any. If they are parts, "
    "which a reply must all give, pass --reward answer:all"
)


class Reference(NamedTuple):
    """What one record gives as the right answer."""

    answers: list[Expected]
    needed: Needed | None  # of several. None if the record does not tell


def _listed(value: Any) -> list[Any]:
    values = value if isinstance(value, list) else [value]
    return [one for one in values if one is not None and one == one]  # NaN is pandas' empty cell


def _given(columns: dict[str, Any]) -> Iterator[tuple[str, list[Any], Needed | None]]:
    """Each field that may hold the answer, with its values."""
    folded = {name.strip().lower(): value for name, value in columns.items()}
    for name in filter(folded.__contains__, ANSWER_COLUMNS):
        if isinstance(value := folded[name], dict):
            yield name, [one for key in ALIAS_KEYS for one in _listed(value.get(key))], "any"
            yield from _given(value)
        else:
            yield name, _listed(value), NEEDED_BY_COLUMN.get(name)


def reference_of(columns: dict[str, Any], prompt: str = "") -> Reference:
    """It has no answers if the record gives none."""
    for name, values, needed in _given(columns):
        values = [value for value in values if name != "completion" or str(value).strip() not in PLACEHOLDERS]
        if answers := list(filter(None, (expected_of(value, prompt) for value in values))):
            return Reference(answers, needed)
    return Reference([], None)


def is_unscored(columns: dict[str, Any]) -> bool:
    """Whether the record says that it has no right answer, as MiniMind's open questions do by an empty `gt`."""
    return any(name.strip().lower() == "gt" and value == [] for name, value in columns.items())


def usable_prompts(
    corpus: Corpus, rewards: Sequence[str], tools: Sequence[Any], activity: str | None
) -> Iterator[PromptRecord]:
    """One at a time. A record that has no tools of its own is shown `tools`."""
    found = False
    for _, record in corpus.documents(activity):
        assert isinstance(record, PromptRecord)
        if not set(rewards).isdisjoint(CHECKERS):
            answers, needed = reference_of(record.columns)
            if not answers and is_unscored(record.columns):
                corpus.tally.count("unscored", record.place)
            elif not answers:
                corpus.reject(record.place, BadRecord(NO_ANSWER))
                continue
            elif len(answers) > 1 and not needed and "answer" in rewards:
                corpus.refuse(record.place, WHICH_LIST)
        found = True
        yield replace(
            record, conversation=replace(record.conversation, tools=record.conversation.tools or list(tools) or None)
        )
    if not found:
        raise corpus.empty_error()
