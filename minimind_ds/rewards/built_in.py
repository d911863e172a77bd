"""The rewards that --reward knows by name. Each gives a reply from 0 to 1."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from minimind_ds.config.labels import folded_label
from minimind_ds.errors import InputError, suggestion
from minimind_ds.rewards.checker import is_right, share_right
from minimind_ds.rewards.expected import ANSWER_COLUMNS, Needed, is_unscored, reference_of

WORD = re.compile(r"[\u2e80-\u9fff]|[^\W\u2e80-\u9fff]+")  # a Chinese character counts as one
LOOP = re.compile(r"(.{1,150}?)\1{3,}", re.DOTALL)
MIN_LOOP_CHARACTERS, MIN_LOOP_WORDS = 16, 12
ARE_LABELS = "chosen among labels"  # an argument that says so of the completions

Reward = Callable[..., Sequence[float | None]]  # None says that it does not apply


def last_turn(completion: Any) -> str:
    """The text of the model's last turn, with its thought. Earlier turns and tools' results count for nothing."""
    if isinstance(completion, str):
        return completion
    turn: dict[str, Any] = next(
        (one for one in reversed(completion) if one.get("role", "assistant") == "assistant"), {}
    )
    thought = f"<think>{turn['reasoning_content']}</think>" if turn.get("reasoning_content") else ""
    return thought + (turn.get("content") or "")


def _texts(completions: list[Any]) -> list[str]:
    return list(map(last_turn, completions))


def _ends_in_a_call(completion: Any) -> bool:
    last = {} if isinstance(completion, str) or not completion else completion[-1]
    return bool(last.get("tool_calls")) or last.get("role") == "tool"


def _for_whole_replies(reward: Reward) -> Reward:
    """A reply that was cut off earns nothing: its last number is no answer, and it had no time to repeat itself."""

    @functools.wraps(reward)
    def paid(*arguments: Any, is_cut: Sequence[bool] = (), **columns: Any) -> list[float | None]:
        values = reward(*arguments, **columns)
        return [0.0 if cut and value else value for value, cut in itertools.zip_longest(values, is_cut)]

    return paid


def _checked(needed: Needed | None, /, completions: list[Any], **columns: Any) -> list[float | None]:
    rewards: list[float | None] = []
    for place, completion in enumerate(completions):
        own = {name: values[place] for name, values in columns.items() if name.strip().lower() in ANSWER_COLUMNS}
        prompt = str(columns["prompts"][place]) if "prompts" in columns else ""
        reference, reply = reference_of(own, prompt), last_turn(completion)
        if not reference.answers:
            rewards.append(None if is_unscored(own) else 0.0)
        elif _ends_in_a_call(completion):
            rewards.append(0.0)
        elif columns.get(ARE_LABELS):  # to the checker, 1.10 would be 1.1, and "payment is late" would be late
            rewards.append(
                float(any(folded_label(reply) == folded_label(one.whole or one.text) for one in reference.answers))
            )
        elif len(reference.answers) == 1 or (needed or reference.needed) == "any":
            rewards.append(float(any(is_right(reply, one) for one in reference.answers)))
        else:
            rewards.append(share_right(reply, reference.answers))
    return rewards


@_for_whole_replies
def answer(completions: list[Any], **columns: Any) -> list[float | None]:
    """1 for each completion whose final answer is the right one, and else 0. None where `gt` is an empty list.

    As in TRL, a column such as `answer` or `ground_truth` is a list with one value for each completion. Where that
    value is itself a list, the reward is the share of its answers that are given. Of `aliases`, any one earns 1.
    """
    return _checked(None, completions, **columns)


@_for_whole_replies
def think(completions: list[Any], **columns: Any) -> list[float]:
    """1 for a thought that is closed once and followed by an answer. The template may have opened it."""

    def is_well_formed(text: str) -> bool:
        thought, _, words = text.lstrip().removeprefix("<think>").partition("</think>")
        return all(part.strip() and "think>" not in part for part in (thought, words))

    return [float(is_well_formed(text)) for text in _texts(completions)]


def is_looping(text: str) -> bool:
    """Whether the text ends in one phrase over and over, or repeats most of its runs of three words."""
    ending = LOOP.match(text.rstrip("\ufffd")[:-600:-1])  # read backwards
    if ending and len(ending[0]) >= MIN_LOOP_CHARACTERS:
        return True
    return len(WORD.findall(text)) >= MIN_LOOP_WORDS and _new_share(text) < 0.5


def _new_share(text: str) -> float:
    words = WORD.findall(text.casefold())
    trigrams = list(zip(words, words[1:], words[2:], strict=False))
    return len(set(trigrams)) / len(trigrams) if trigrams else float(bool(words))


@_for_whole_replies
def no_repetition(completions: list[Any], **columns: Any) -> list[float]:
    """The share of the reply's runs of three words that are new. An empty reply gets 0."""
    return list(map(_new_share, _texts(completions)))


@_for_whole_replies
def length(shortest: int, longest: int, /, completions: list[Any], **columns: Any) -> list[float]:
    """1 within that range of characters. Outside it falls off, so that nearer replies are still better."""
    sizes = [len(text.strip()) for text in _texts(completions)]
    return [size / shortest if size < shortest else min(1.0, longest / max(1, size)) for size in sizes]


BY_NAME: dict[str, Reward] = {
    "answer": answer,
    "answer:any": _for_whole_replies(partial(_checked, "any")),
    "answer:all": _for_whole_replies(partial(_checked, "all")),
    "think": think,
    "no-repetition": no_repetition,
}


def named(name: str) -> Reward:
    """One of BY_NAME, or length:MIN-MAX."""
    if (span := re.fullmatch(r"length:(\d{1,9})-(\d{1,9})", name)) and int(span[1]) <= int(span[2]):
        return partial(length, int(span[1]), int(span[2]))
    if name not in BY_NAME:
        known = f"{', '.join(BY_NAME)}, length:MIN-MAX or FILE.py:FUNCTION"
        raise InputError(f"--reward takes {known}, not {name}{suggestion(name, BY_NAME)}")
    return BY_NAME[name]
