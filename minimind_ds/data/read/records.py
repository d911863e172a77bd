"""What a record means. STYLES lists the styles that are known by their fields; templates read all others."""

from __future__ import annotations

import re
import shlex
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from minimind_ds.config import field_template
from minimind_ds.config.settings import ReadSettings
from minimind_ds.data.read.documents import Conversation, Document, PromptRecord
from minimind_ds.data.read.fields import Fields, as_lines, as_list, as_text, as_words, json_text
from minimind_ds.data.read.formats import BadRecord
from minimind_ds.data.read.messages import (
    CHAT_FIELDS,
    QUESTION_FIELDS,
    REASONING_FIELDS,
    ConversationBuilder,
    add_context,
    add_history,
    holds_turns,
    question_of,
)
from minimind_ds.data.read.options import answer_letter
from minimind_ds.data.read.preferences import fault_of, read_pair, side_fields
from minimind_ds.data.read.unread import BOOKKEEPING_FIELD

TEXT_FIELDS = ("text", "content")
OUTPUT_FIELDS = ("output", "response", "completion")  # what these hold is the reply, even if it is a list
ANSWER_FIELDS = (*OUTPUT_FIELDS, "solution", "answer", "answerkey", "target", "targets", "assistant")
REWARD_FIELDS = ("gt", "ground_truth", "reward_model")  # what a reward function checks a reply against
FOR_REWARDS = ("answers", *REWARD_FIELDS, *ANSWER_FIELDS, *REASONING_FIELDS)
PLACEHOLDER_REPLIES = ("", "空")  # what ends MiniMind's prompts for RL
GENERATED_FIELDS = (
    "prompt_index",
    "source",
    "confidence",
    "raw_score",
    "reward",
    "chosen_reward",
    "rejected_reward",
)  # by `generate`
RECORD_MARKS = ("label", "kto_tag")  # false or 0 marks the reply as a bad one
KNOWN_FIELDS = (*TEXT_FIELDS, *QUESTION_FIELDS, *CHAT_FIELDS, "chosen")


class WrongFields(BadRecord):
    """The record may be sound, but we do not know which of its fields to train on."""


@dataclass
class Reading:
    """What became of one record."""

    style: str
    document: Document | None  # None if there is nothing to train on
    dropped_as: str = "empty"  # then why; a key of tally.RECORD_COUNTERS
    turns_left_out: Counter[str] = field(default_factory=Counter)
    unread: list[tuple[str, Any]] = field(default_factory=list)
    is_prompt: bool = False  # whether it looks like a prompt for reinforcement learning
    changes: set[str] = field(default_factory=set)  # to a record that is kept; keys of tally.RECORD_COUNTERS
    text_field: str | None = None  # the one that a text was taken from


def _chat_reading(style: str, builder: ConversationBuilder, record: Fields) -> Reading:
    if record.take_verdict(*RECORD_MARKS) is False:
        builder.finish(record)
        return Reading(style, None, dropped_as="labelled_bad")
    conversation = builder.finish(record)
    if conversation is None:
        return Reading(style, None, dropped_as="all_marked" if builder.left_out["marked"] else "empty")
    return Reading(style, conversation, turns_left_out=builder.left_out, changes=builder.changes)


def _text(record: Fields, name: str) -> Reading:
    return Reading(f"text in '{name}'", as_lines(_prose_of(record.take(name)), f"'{name}'") or None, text_field=name)


def _conversation(record: Fields) -> Reading:
    name = str(record.first(CHAT_FIELDS))
    builder = ConversationBuilder()
    builder.add_turns(record, name)
    reading = _chat_reading(f"conversations in '{name}'", builder, record)
    if builder.messages:
        last = builder.messages[-1]
        if last["role"] == "assistant":
            reading.is_prompt = last["content"].strip() in PLACEHOLDER_REPLIES and "tool_calls" not in last
        else:
            reading.is_prompt = reading.document is None or record.has(*REWARD_FIELDS)
    return reading


def _exchange(record: Fields) -> Reading:
    """One question and its answer: Alpaca, Dolly, GSM8K, prompt and completion, and their like."""
    question_name, answer_name = str(record.first(QUESTION_FIELDS)), record.first(ANSWER_FIELDS)
    if answer_name is None:
        raise WrongFields(f"a record with 'instruction' needs 'output'. {template_advice(record)}")
    builder = ConversationBuilder()
    add_history(builder, record)
    question, value = question_of(builder, record), record.take(answer_name)
    is_object = isinstance(value, dict) and value.keys().isdisjoint(("aliases", "text", "role", "from"))
    if is_object or (isinstance(value, list) and answer_name in OUTPUT_FIELDS and not any(map(_is_turn, value))):
        answer = json_text(value, f"'{answer_name}'")
    elif isinstance(value, list | dict):
        raise WrongFields(
            f"'{answer_name}' holds several answers, or parts of one. {_advice_to_pick(record, answer_name)}"
        )
    else:
        answer = (answer_name == "answer" and answer_letter(record)) or as_words(value, f"'{answer_name}'")
    builder.add_exchange(question, answer, record.take_text(*REASONING_FIELDS))
    is_alpaca = "instruction" in record.names
    style = "Alpaca instructions" if is_alpaca else f"exchanges in '{question_name}' and '{answer_name}'"
    return _chat_reading(style, builder, record)


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and "role" in value


def _advice_to_pick(record: Fields, answer_name: str) -> str:
    value, path = record.peek(answer_name), answer_name
    while value and isinstance(value, list | dict):
        parts = dict(enumerate(value)) if isinstance(value, list) else value
        step = next(key for key in ("value", "text", "content", *parts) if key in parts)
        value, path = parts[step], f"{path}.{step}"
    question = shlex.quote(f"{{{record.first(QUESTION_FIELDS)}}}")
    return f"Say which to learn, as with --prompt-template {question} --reply-template {shlex.quote(f'{{{path}}}')}"


def _calls(record: Fields) -> Reading:
    """xLAM's form: a question, the tools, and the calls that answer it."""
    builder = ConversationBuilder()
    add_context(builder, record)
    builder.add_calls(record, as_list(record.take("answers"), "'answers'"))
    return _chat_reading("tool calls in 'answers'", builder, record)


def _prompt_and_completion(record: Fields) -> Reading:
    """TRL's form with message lists, in which only the completion is trained on."""
    builder = ConversationBuilder()
    builder.add_turns(record, "prompt", untrained_because="in the prompt")
    if isinstance(record.peek("completion"), str):
        builder.add({"role": "assistant", "content": record.take_text("completion")})
    else:
        builder.add_turns(record, "completion")
    return _chat_reading("conversations in 'prompt' and 'completion'", builder, record)


def _prompt_alone(record: Fields) -> Reading:
    return Reading("prompts", None, dropped_as="prompt", is_prompt=True)


def _preference_pair(record: Fields) -> Reading:
    sides = side_fields(record)
    assert sides is not None
    style, pair = f"pairs in '{sides[0]}' and '{sides[1]}'", read_pair(record, *sides)
    if pair and pair.chosen.messages == pair.rejected.messages:
        return Reading(style, None, dropped_as="same_sides")
    fault = fault_of(pair, record) if pair else "one_sided"
    return Reading(style, None, dropped_as=fault) if fault else Reading(style, pair)


def _lone_message(record: Fields) -> Reading:
    raise BadRecord('a lone message; write a conversation as {"messages": [...]}, or pass --text-field content')


def _has_turns_as_prompt(record: Fields) -> bool:
    prompt = record.peek("prompt")
    return isinstance(prompt, list) and any(isinstance(turn, dict) for turn in prompt)


class RecordStyle(NamedTuple):
    """How to know a style of record, and how to read it."""

    matches: Callable[[Fields], object]
    read: Callable[[Fields], Reading]


# The first that matches reads the record.
STYLES = (
    # Most records of most corpora are just this, so it spares them all the other questions.
    RecordStyle(lambda r: list(r.names) == ["text"] and r.has("text"), lambda r: _text(r, "text")),
    RecordStyle(side_fields, _preference_pair),
    RecordStyle(lambda r: r.has(*CHAT_FIELDS), _conversation),
    RecordStyle(lambda r: r.has("instruction"), _exchange),
    RecordStyle(lambda r: r.has("role") and r.first(["content"]), _lone_message),
    RecordStyle(lambda r: r.has(*TEXT_FIELDS), lambda r: _text(r, str(r.first(TEXT_FIELDS)))),
    RecordStyle(lambda r: _has_turns_as_prompt(r) and r.has("completion"), _prompt_and_completion),
    RecordStyle(_has_turns_as_prompt, _prompt_alone),
    RecordStyle(lambda r: r.first(QUESTION_FIELDS) and r.first(ANSWER_FIELDS), _exchange),
    RecordStyle(lambda r: r.has(*QUESTION_FIELDS) and r.has("tools") and "answers" in r.names, _calls),
    RecordStyle(lambda r: r.first([*CHAT_FIELDS, *TEXT_FIELDS, "instruction"]), lambda r: Reading("empty", None)),
    RecordStyle(lambda r: r.has("prompt") and (len(r.names) == 1 or r.has(*REWARD_FIELDS)), _prompt_alone),
)


def _part_of(value: Any, step: str, name: str) -> Any:
    """One step down a path in the field `name`. In a list, a number picks an item, and a key is taken from each."""
    if isinstance(value, list) and step.isdecimal():
        return value[int(step)] if int(step) < len(value) else None
    if isinstance(value, list):
        having = [item for item in value if isinstance(item, dict) and step.lower() in Fields(item, name).names]
        if having or not value:
            return [as_words(_part_of(item, step, name), f"'{step}'") for item in having]
    if isinstance(value, dict) and step.lower() in (inner := Fields(value, name)).names:
        return inner.peek(step.lower())
    if value is not None:
        raise WrongFields(f"{name!r} has no part called {step!r}")
    return None


def _value_at(record: Fields, path: str, as_prose: bool = False) -> str:
    """A template's field, such as `title`, `answers.text.0` or `sections.body`."""
    name, *steps = [path.strip().lower()] if path.strip().lower() in record.names else re.findall(r"[^.\[\]]+", path)
    if name.strip().lower() not in record.names:
        raise WrongFields(f"no field called {name!r}; {_listing(record)}")
    value = record.take(name.strip().lower())
    for step in steps:
        value = _part_of(value, step, name)
    return as_words(_prose_of(value) if as_prose else value, f"'{path}'")


def _prose_of(value: Any) -> Any:
    """Sections or paragraphs that are objects stand for their texts, without their numbers, ids and hashes."""
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        return value
    return [text for item in value for name, text in item.items() if _is_prose(name, text)]


def _is_prose(name: str, value: Any) -> bool:
    return isinstance(value, str) and bool(value) and not BOOKKEEPING_FIELD.fullmatch(name.strip().lower())


def _by_flags(record: Fields, settings: ReadSettings) -> Reading | None:
    """None if no flag says how to read it."""

    def filled(template: str, as_prose: bool = False) -> str:
        text = field_template.fill(template, lambda path: _value_at(record, path, as_prose))
        return as_text(text, "the filled template")

    if settings.text_template:
        return Reading("text by template", filled(settings.text_template, as_prose=True) or None)
    if settings.prompt_template and settings.reply_template:
        builder = ConversationBuilder()
        builder.add_exchange(filled(settings.prompt_template), filled(settings.reply_template))
        if any(name.lower() in RECORD_MARKS for name in settings.named_fields):  # then it is text, and no verdict
            return Reading("exchanges by template", builder.finish(record))
        return _chat_reading("exchanges by template", builder, record)
    if settings.text_field:
        name = settings.text_field.strip().lower()
        if name in record.names:
            return _text(record, name)
        if name.partition(".")[0] not in record.names:
            raise WrongFields(f"no field called {name}; {_listing(record)}. {template_advice(record)}")
        return Reading(f"text in '{name}'", _value_at(record, name, as_prose=True) or None, text_field=name)
    return None


def interpret(value: Any, settings: ReadSettings) -> Reading:
    """Read one record. Raises `BadRecord`."""
    if value is None or (isinstance(value, str) and not (settings.text_template or settings.prompt_template)):
        return Reading("plain text", as_text(value, "the text") or None)
    if isinstance(value, str):
        value = {"text": value}
    elif isinstance(value, list) and not settings.named_fields:
        value = {"messages": value}
    record = Fields(value, "a record")
    reading = _by_flags(record, settings)
    if reading is None:
        style = next((style for style in STYLES if style.matches(record)), None)
        if style is None:
            raise WrongFields(f"this is no style of record that we know; {_listing(record)}. {template_advice(record)}")
        reading = style.read(record)
        if record.has("prompt_index") and "source" in record.names:
            if record.take("cut"):  # trained on, it would teach the model to stop in mid-sentence
                reading = Reading(reading.style, None, dropped_as="cut_off")
            for name in GENERATED_FIELDS:
                record.take(name)
    reading.unread = list(record.unread())
    return reading


def interpret_as_prompt(value: Any, settings: ReadSettings) -> Reading:
    """Read one record for reinforcement learning. A last reply is dropped: MiniMind has a placeholder there."""
    if value is None or isinstance(value, str | list):
        value = {"prompt": value}
    record, builder = Fields(value, "a record"), ConversationBuilder()
    is_plain = True
    if settings.prompt_template:
        question = field_template.fill(settings.prompt_template, lambda path: _value_at(record, path))
        builder.add({"role": "user", "content": as_text(question, "the filled template")})
    elif record.first((*CHAT_FIELDS, *QUESTION_FIELDS)):
        is_plain = not record.has(*CHAT_FIELDS) and not holds_turns(record.peek("prompt"))
        add_context(builder, record)
    else:
        raise WrongFields(f"this record has no prompt; {_listing(record)}. Name its fields with --prompt-template")
    whole = builder.conversation(record)
    has_reply = bool(whole.messages) and whole.messages[-1]["role"] == "assistant"
    messages = whole.messages[:-1] if has_reply else whole.messages
    if not any(message["content"] for message in messages if message["role"] != "system"):
        return Reading("prompts", None)
    columns = {name: item for name, item in value.items() if name.strip().lower() not in ("prompt", *CHAT_FIELDS)}
    if settings.reply_template:
        columns["gt"] = field_template.fill(settings.reply_template, lambda path: _value_at(record, path))
    elif has_reply and whole.messages[-1]["content"].strip() not in PLACEHOLDER_REPLIES:
        columns.setdefault("completion", whole.messages[-1]["content"])
    elif "options" in builder.changes and (letter := answer_letter(record)):
        columns.setdefault("gt", letter)
    as_given = messages[-1]["content"] if is_plain else messages
    # Rewards get every field, but the model sees none of these.
    unread = [(name, item) for name, item in record.unread() if isinstance(item, str) and name not in FOR_REWARDS]
    prompt = PromptRecord(Conversation(messages, whole.tools), as_given, columns)
    return Reading("prompts", prompt, unread=unread, changes=builder.changes)


def _listing(record: Fields) -> str:
    as_text("".join(record.names), "its keys")  # keys in another encoding match nothing, and that is the error to name
    return f"the record has {', '.join(map(repr, record.names[:10])) or 'no keys'}"


def template_advice(record: Fields) -> str:
    """The flags that would read this record's two longest fields."""
    lengths: Counter[str] = Counter()
    for name in record.names:
        value = record.peek(name)
        for item in value if isinstance(value, list) else [value]:
            parts = {f"{name}.{key}": part for key, part in item.items()} if isinstance(item, dict) else {name: item}
            lengths.update({path: len(part) for path, part in parts.items() if isinstance(part, str)})
    worded = [name for name in lengths if not BOOKKEEPING_FIELD.fullmatch(name)] or list(lengths)
    longest = sorted(worded, key=lambda name: -lengths[name])[:2]
    return advice_for([name for name in worded if name in longest])


def advice_for(names: list[str]) -> str:
    """The flags that would read one or two fields."""
    if len(names) < 2:
        return f"Name the field with --text-field {shlex.quote(names[0]) if names else 'NAME'}"
    first, second = (f"{{{name}}}" for name in names[:2])
    text = shlex.quote(f"{first}\\n{second}")
    return (
        f"For text pass --text-template {text} or --text-field; for a question and its answer pass "
        f"--prompt-template {shlex.quote(first)} --reply-template {shlex.quote(second)}"
    )
