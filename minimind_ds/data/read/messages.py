"""A conversation's turns, in whichever style they come, as messages for a chat template."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any

from minimind_ds.data.read.documents import Conversation, Message
from minimind_ds.data.read.fields import Fields, as_json, as_list, as_text, as_words
from minimind_ds.data.read.formats import BadRecord, parse_json
from minimind_ds.data.read.options import has_options, option_lines

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "tool_response", "function_response", "ipython"), "tool"),
}
CALLING_ROLES = ("function_call", "tool_call")  # their content is the call
ROLE_FIELDS = ("role", "from", "speaker")
CONTENT_FIELDS = ("content", "value", "text")
CALL_FIELDS = ("tool_calls", "function_call")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "thought")
SYSTEM_FIELDS = ("system", "system_prompt", "system_message")
TOOL_FIELDS = ("tools", "functions")
# False or 0 in any of these marks a reply as not to be trained on.
TURN_MARKS = ("weight", "loss", "loss_mask", "loss_scale", "train", "training", "trainable", "label")
# A turn that is one object with both sides, as in {"human": ..., "assistant": ...}.
USER_SIDES = ("human", "user", "input", "question", "query", "prompt")
ASSISTANT_SIDES = ("assistant", "gpt", "bot", "output", "answer", "response")


# Hermes' records have these tags in their text, and a chat template would add its own.
TAGGED_RESULT = re.compile(r"\s*<tool_response>\s*(.*?)\s*</tool_response>\s*", re.DOTALL)
TAGGED_TOOLS = re.compile(r"\s*<tools>\s*[\[{].*?</tools>", re.DOTALL)


class ConversationBuilder:
    """Collects messages in order. `left_out` counts the turns that are not trained on, by the reason."""

    def __init__(self) -> None:
        self.left_out: Counter[str] = Counter()
        self.messages: list[Message] = []
        self._untrained: set[int] = set()
        self._tools: list[Any] = []
        self.changes: set[str] = set()  # keys of tally.RECORD_COUNTERS
        self._call_ids: list[Any] = []  # of the last reply's calls
        self._answered: list[int] = []  # for each result since, the place of its call among those

    def add(self, message: Message, untrained_because: str | None = None) -> None:
        """The reason matters only for a reply."""
        if message["role"] == "assistant":
            if not any(message.get(key) for key in ("content", "tool_calls", "reasoning_content")):
                untrained_because = "empty reply"
            if untrained_because:
                self._untrained.add(len(self.messages))
                self.left_out[untrained_because] += 1
        self.messages.append(message)

    def add_exchange(self, question: str, answer: str, reasoning: str = "", trained: bool = True) -> None:
        """One with nothing on either side is dropped."""
        if not question and not answer:
            self.left_out["empty exchange"] += 1
            return
        reply = {"role": "assistant", "content": answer}
        if reasoning:
            reply["reasoning_content"] = reasoning
        self.add({"role": "user", "content": question})
        self.add(reply, None if trained else "marked")

    def add_turns(self, record: Fields, name: str, untrained_because: str | None = None) -> None:
        """The list of turns in the record's field `name`."""
        for value in as_list(record.take(name), "the conversation"):
            turn = record.inner(value, "a message", name)
            trained = turn.take_verdict(*TURN_MARKS) is not False
            if str(turn.peek("loss_weight")) in (("1", "1.0") if _is_reply(turn) else ("0", "0.0")):
                turn.take("loss_weight")  # it only says what we do anyway
            # MiniMind keeps the tools on the system message, the other styles beside the conversation.
            self._tools += as_list(turn.take(*TOOL_FIELDS), "tools")
            if turn.has(*ROLE_FIELDS):
                self._add_turn(turn, untrained_because if trained else "marked")
            elif turn.first(USER_SIDES) and turn.first(ASSISTANT_SIDES):
                if system := turn.take_text(*SYSTEM_FIELDS):
                    self.add({"role": "system", "content": system})
                self.add_exchange(turn.take_text(*USER_SIDES), turn.take_text(*ASSISTANT_SIDES), trained=trained)
            else:
                raise BadRecord(f"a message has no 'role' or 'from'; it has {', '.join(map(repr, turn.names[:10]))}")

    def add_calls(self, record: Fields, calls: list[Any]) -> None:
        """A reply that is nothing but these tool calls."""
        parsed = [_tool_call(record.inner(call, "a tool call", "tool_calls")) for call in calls]
        self.add({"role": "assistant", "content": "", "tool_calls": parsed})

    def _add_turn(self, turn: Fields, untrained_because: str | None) -> None:
        message, last = _message(turn), len(self.messages) - 1
        if message["role"] == "tool":
            self._add_results(message["content"], turn.take("tool_call_id"))
        elif _speaker(turn) in CALLING_ROLES and self.messages and self.messages[last]["role"] == "assistant":
            # ms-swift has a turn for each call. Trained so, a model would end its reply before it calls.
            earlier = self.messages.pop()
            was_marked = last in self._untrained and any(earlier.get(key) for key in ("content", "tool_calls"))
            self._untrained.discard(last)
            calls = earlier.get("tool_calls", []) + message.get("tool_calls", [])
            self.add(earlier | {"tool_calls": calls}, "marked" if was_marked else untrained_because)
            self.changes.add("tool_turns")
        else:
            self.add(message, untrained_because)
            calls = as_list(turn.peek("tool_calls"), "tool calls")
            self._call_ids, self._answered = [call.get("id") for call in calls], []

    def _add_results(self, content: str, call_id: Any) -> None:
        """Templates write no ids, so results must stand in the order of their calls."""
        results = [content]
        if content and not TAGGED_RESULT.sub("", content):
            results = TAGGED_RESULT.findall(content)
            self.changes.add("tool_turns")
        rank = self._call_ids.index(call_id) if call_id and call_id in self._call_ids else len(self._call_ids)
        for result in results:
            if later := sum(other > rank for other in self._answered):
                self.changes.add("tool_turns")
            self.messages.insert(len(self.messages) - later, {"role": "tool", "content": result})
            self._answered.append(rank)

    def add_request(self, request: Fields) -> None:
        """The messages and tools of a request to OpenAI's API."""
        self.add_turns(request, "messages")
        self._tools += as_list(request.take(*TOOL_FIELDS), "tools")

    def conversation(self, record: Fields) -> Conversation:
        """Returns the turns, with the record's system prompt and tools."""
        messages, untrained = self.messages, self._untrained
        if messages and messages[0]["role"] != "system" and (system := record.take_text(*SYSTEM_FIELDS)):
            messages = [{"role": "system", "content": system}, *messages]
            untrained = {place + 1 for place in untrained}
        tools = as_json(as_list(record.take(*TOOL_FIELDS), "tools") or self._tools, "tools")
        if tools and messages and messages[0]["role"] == "system" and TAGGED_TOOLS.search(messages[0]["content"]):
            messages = [messages[0] | {"content": TAGGED_TOOLS.sub("", messages[0]["content"])}, *messages[1:]]
            self.changes.add("tool_turns")
        return Conversation(messages, tools or None, frozenset(untrained))

    def finish(self, record: Fields) -> Conversation | None:
        """The conversation, or None if no reply is left to train on."""
        conversation = self.conversation(record)
        replies = conversation.replies
        if conversation.untrained.issuperset(replies):
            return None
        if trailing := len(conversation.messages) - 1 - replies[-1]:
            self.left_out["after the last reply"] += trailing
        return conversation


def holds_turns(value: Any) -> bool:
    """Whether a field is one message or a list of them, perhaps as JSON inside a table's cell."""
    if isinstance(value, str) and re.match(r'\s*(\[\s*)?\{\s*"(role|from|content|value)"', value):
        value = parse_json(value)
        return not isinstance(value, BadRecord) and all(
            Fields(turn, "").has(*ROLE_FIELDS) for turn in as_list(value, "")
        )
    return bool(value) and any(isinstance(turn, dict) for turn in (value if isinstance(value, list) else [value]))


def _speaker(turn: Fields) -> str:
    return str(turn.take(*ROLE_FIELDS)).strip().lower()


def _is_reply(turn: Fields) -> bool:
    return ROLES.get(_speaker(turn)) == "assistant"


def _message(turn: Fields) -> Message:
    speaker = _speaker(turn)
    for span in as_list(turn.take("train_detail"), "'train_detail'"):
        if Fields(span, "a part of 'train_detail'").take_verdict("train") is False:
            raise BadRecord("'train_detail' leaves out a part of a reply, and only whole replies can be left out")
    if speaker not in ROLES:
        raise BadRecord(f"unknown role {speaker[:40]!r}; use system, user, assistant or tool")
    if not turn.first((*CONTENT_FIELDS, *CALL_FIELDS)):
        raise BadRecord("a message has no 'content' or 'value'")
    content, reasoning = _content(turn)
    message: Message = {"role": ROLES[speaker], "content": content}
    calls = turn.take(*CALL_FIELDS)
    if message["role"] == "tool":
        turn.take("name")  # the call before it says the same
    if speaker in CALLING_ROLES and not calls:
        calls, message["content"] = content, ""
    if parsed := as_list(calls, "tool calls"):
        message["tool_calls"] = [_tool_call(turn.inner(call, "a tool call", "tool_calls")) for call in parsed]
    if reasoning := reasoning or turn.take_text(*REASONING_FIELDS):
        message["reasoning_content"] = reasoning
    return message


def _content(turn: Fields) -> tuple[str, str]:
    """A message's words, and the reasoning among its parts."""
    value = turn.take(*CONTENT_FIELDS)
    if not isinstance(value, list):
        return as_words(value, "a message's content"), ""
    words: list[str] = []
    reasoning: list[str] = []
    for item in value:
        part = turn.inner({"text": item} if isinstance(item, str) else item, "a content part", "content")
        kind = str(part.take("type") or "text").lower()
        name = part.first((*CONTENT_FIELDS, *REASONING_FIELDS))
        if name is None or not (kind.endswith("text") or kind in REASONING_FIELDS):
            raise BadRecord(f"a message holds a part that is not text ({kind[:40]})")
        text = part.take(name)
        if text is not None and not isinstance(text, str):
            raise BadRecord(f"a content part must be a string, not {type(text).__name__}")
        (reasoning if kind in REASONING_FIELDS else words).append(text or "")
    return as_text("".join(words), "a message's content"), as_text("".join(reasoning), "the reasoning")


def _tool_call(call: Fields) -> Message:
    call.take("type")
    call.take("id")
    function = call.inner(call.take("function"), "a tool call", "function") if call.has("function") else call
    name = function.take_text("name")
    if not name:
        raise BadRecord("a tool call has no name")
    arguments = function.take("arguments", "parameters", "args", "input") or {}
    # OpenAI's are JSON inside a string, which a template would quote a second time.
    if isinstance(arguments, str) and isinstance(parsed := parse_json(arguments), dict):
        arguments = parsed
    return {"type": "function", "function": {"name": name, "arguments": as_json(arguments, "a tool call's arguments")}}


CHAT_FIELDS = ("conversations", "messages", "conversation")
QUESTION_FIELDS = ("instruction", "question", "prompt", "query", "problem", "input", "inputs", "human", "user")


def add_history(builder: ConversationBuilder, record: Fields) -> None:
    """Alpaca's earlier exchanges."""
    for pair in as_list(record.take("history"), "'history'"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadRecord("'history' must be a list of [question, answer] pairs")
        builder.add_exchange(as_text(pair[0], "a question in 'history'"), as_text(pair[1], "an answer in 'history'"))


def question_of(builder: ConversationBuilder, record: Fields) -> str:
    """The question, with Alpaca's input or Dolly's context below it, and then any options."""
    parts = dict.fromkeys((str(record.first(QUESTION_FIELDS)), "input", "context"))
    question = "\n".join(filter(None, (as_words(record.take(name), f"'{name}'") for name in parts)))
    options = option_lines(record) if has_options(record) else []
    if all(option in question for option in options):
        return question
    builder.changes.add("options")
    return "\n".join([question, *options])


def add_context(builder: ConversationBuilder, record: Fields) -> None:
    """The record's turns, or else its history and question. Nothing if it has neither."""
    if holds_turns(record.peek("prompt")):
        builder.add_turns(record, "prompt")
    elif record.has(*CHAT_FIELDS):
        builder.add_turns(record, str(record.first(CHAT_FIELDS)))
    elif record.has(*QUESTION_FIELDS):
        add_history(builder, record)
        builder.add({"role": "user", "content": question_of(builder, record)})


ASKING = ("prompt", "instruction", "question", "query", "input")
REPLYING = ("chosen", "rejected", "completion", "response", "output")
TURN_END = re.compile(r"<\|im_end\|>\s*(<\|endoftext\|>\s*)?$")
# What opens a turn, by what the text must begin with.
OPENINGS = {
    re.compile(r"\s*<\|im_start\|>(system|user)\r?\n"): re.compile(r"<\|im_start\|>(system|user|assistant)(?:\r?\n|$)"),
    re.compile(r"\s*Human: "): re.compile(r"(?:^\s*|\r?\n\r?\n)(Human|Assistant):(?: |$)"),
}


def _turns(text: Any) -> list[Message] | None:
    """None unless the text is a conversation that goes on to a reply, or asks for one."""
    for beginning, opening in OPENINGS.items():
        if isinstance(text, str) and beginning.match(text):
            _, *parts = opening.split(text)
            turns = [
                {"role": role.lower(), "content": TURN_END.sub("", said).strip()}
                for role, said in zip(parts[0::2], parts[1::2], strict=True)
            ]
            if any(turn["role"] == "assistant" for turn in turns):
                return turns if turns[-1]["content"] else turns[:-1]
    return None


def with_turns(record: Any) -> Any:
    """The record with lists of messages in place of such texts. Else the chat template would be applied twice."""
    if not isinstance(record, dict):
        return record
    names = {name.strip().lower(): name for name in record}
    asking = next((names[name] for name in ASKING if name in names), None)
    replying = [names[name] for name in REPLYING if isinstance(record.get(names.get(name)), str)]
    is_pair = "chosen" in names and "rejected" in names
    if is_pair and all(sides := [_turns(record[names[side]]) for side in ("chosen", "rejected")]):
        return record | {names["chosen"]: sides[0], names["rejected"]: sides[1]}
    if asking is None or not (context := _turns(record[asking])) or context[-1]["role"] == "assistant":
        return record
    others = {name: value for name, value in record.items() if name != asking}
    replies = {name: TURN_END.sub("", record[name]).strip() for name in replying}
    if is_pair:
        return others | replies | {"prompt": context}
    if not replies:  # a prompt for GRPO; or an exchange under other names, which the tally then warns of
        return others | {"prompt": context} if asking == names.get("prompt") else record
    return {name: value for name, value in others.items() if name != replying[0]} | {
        "prompt": context,
        "completion": replies[replying[0]],
    }
