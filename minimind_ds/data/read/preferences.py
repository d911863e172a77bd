"""Preference pairs, as MiniMind, TRL and LLaMA-Factory write them."""

from __future__ import annotations

import copy
import os
import re
from contextlib import suppress
from dataclasses import replace

from minimind_ds.data.read.documents import Conversation, Pair
from minimind_ds.data.read.fields import Fields, as_words
from minimind_ds.data.read.formats import BadRecord
from minimind_ds.data.read.messages import ConversationBuilder, add_context, holds_turns

SIDE_FIELDS = (
    ("chosen", "rejected"),
    ("chosen", "reject"),
    ("chosen_response", "rejected_response"),
    ("response_chosen", "response_rejected"),
    ("messages", "rejected_response"),
    ("response", "rejected_response"),
    ("chosen_messages", "rejected_messages"),
    ("preferred_output", "non_preferred_output"),
    ("response_j", "response_k"),
)
SCORE_FIELDS = [
    (form.format("chosen"), form.format("rejected"))
    for form in ("score_{}", "{}_score", "{}_rating", "{}-rating", "{}_avg_rating", "{}_reward")
]


def side_fields(record: Fields) -> tuple[str, str] | None:
    """The names of the chosen and the rejected side, if the record is a pair. One side may be empty."""
    present = [sides for sides in SIDE_FIELDS if set(sides) <= set(record.names)]
    for chosen, rejected in present:
        if record.has(rejected) or (record.has(chosen) and chosen not in ("messages", "response")):
            return chosen, rejected
    return None


def read_pair(record: Fields, chosen_name: str, rejected_name: str) -> Pair | None:
    """None if a side has no reply of its own. All that the two sides share is prompt."""
    context = ConversationBuilder()
    request = record.peek("input")
    if isinstance(request, dict):  # OpenAI's form has the conversation so far in there
        context.add_request(record.inner(record.take("input"), "'input'", "input"))
    else:
        add_context(context, record)
    if any(isinstance(record.peek(name), bool) for name in (chosen_name, rejected_name)):
        raise BadRecord(f"'{chosen_name}' and '{rejected_name}' must be replies, not true or false")
    if chosen_name == "messages":  # the context is the chosen side, and the rejected reply replaces its last
        chosen = copy.deepcopy(context)
        del context.messages[-1:]
        sides = [chosen, _side(record, rejected_name, context)]
    elif not context.messages and not holds_turns(record.peek(chosen_name)):
        sides = _split_at_common_start(*(record.take_text(name) for name in (chosen_name, rejected_name)))
    else:
        if context.messages and context.messages[-1]["role"] == "assistant":  # the sides stand in for this reply
            del context.messages[-1]
        sides = [_side(record, name, context) for name in (chosen_name, rejected_name)]
    first, second = (side.finish(record) for side in sides)
    if first is None or second is None:
        return None
    if any(message["content"] == record.peek("prompt") for message in first.messages):
        record.take("prompt")  # it only repeats the question
    shared = len(os.path.commonprefix([list(map(repr, side.messages)) for side in (first, second)]))  # type: ignore[type-var]
    if any(side.messages[0]["role"] == "assistant" for side in (first, second)):
        raise BadRecord("one side of this pair has no prompt. Give a 'prompt', or both sides as whole conversations")
    if first.messages == second.messages:
        return Pair(first, second)
    first, second = _after(shared, first), _after(shared, second)
    return Pair(first, second) if all(set(side.replies) - side.untrained for side in (first, second)) else None


def fault_of(pair: Pair, record: Fields) -> str | None:
    """Why the pair would teach the wrong preference, as a key of the tally's counters."""
    for names in SCORE_FIELDS:
        with suppress(TypeError, ValueError):
            chosen_score, rejected_score = (float(record.peek(name)) for name in names)
            for name in names:
                record.take(name)
            if chosen_score < rejected_score:
                return "scored_backwards"
    chosen, rejected = (
        side.messages[: min(set(side.replies) - side.untrained)] for side in (pair.chosen, pair.rejected)
    )
    return "other_prompts" if chosen != rejected else None


def _after(shared: int, side: Conversation) -> Conversation:
    return replace(side, untrained=side.untrained | frozenset(range(shared)))


def _side(record: Fields, name: str, context: ConversationBuilder) -> ConversationBuilder:
    side = copy.deepcopy(context)
    if not holds_turns(record.peek(name)):
        side.add({"role": "assistant", "content": as_words(record.take(name), f"'{name}'")})
        return side
    alone = ConversationBuilder()
    alone.add_turns(record, name)
    if alone.messages[0]["role"] != "assistant":  # a whole conversation, which a `prompt` beside it only repeats
        return alone
    side.add_turns(record, name)
    return side


def _split_at_common_start(chosen: str, rejected: str) -> list[ConversationBuilder]:
    """Two whole texts: the words that both begin with are the question."""
    question = re.sub(r"[!-~]*$", "", os.path.commonprefix([chosen, rejected]), count=1)
    if chosen and rejected and not question.strip():
        raise BadRecord("a preference pair needs a 'prompt', or two sides that begin alike")
    sides = [ConversationBuilder(), ConversationBuilder()]
    for side, text in zip(sides, (chosen, rejected), strict=True):
        side.add_exchange(question.strip(), text[len(question) :].strip())
    return sides
