"""How the first reader read a record. Do not mend it: runs that began with it must resume on the same tokens."""

from __future__ import annotations

from typing import Any

from minimind_ds.data.read.documents import Conversation, Message
from minimind_ds.data.read.fields import as_json, as_list, as_text
from minimind_ds.data.read.formats import BadRecord

TEXT_FIELDS = ("text", "content")
CHAT_FIELDS = ("conversations", "messages", "conversation")
KNOWN_FIELDS = (*TEXT_FIELDS, *CHAT_FIELDS, "instruction")
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function"), "tool"),
}


def interpret(value: Any, text_field: str | None) -> tuple[str, str | Conversation | None]:
    """The record's style and its content, which is None when there is nothing to train on."""
    if value is None or isinstance(value, str):
        return "plain text", as_text(value, "the text") or None
    if isinstance(value, list) and not text_field:
        value = {"messages": value}
    fields = _folded(value, "a record")
    if not text_field:
        if name := next((name for name in CHAT_FIELDS if name in fields), None):
            return f"conversations in '{name}'", _conversation(fields[name], fields)
        if "instruction" in fields:
            return "Alpaca instructions", _alpaca(fields)
        if {"role", "content"} <= fields.keys():
            raise BadRecord('a lone message; write a conversation as {"messages": [...]}, or pass --text-field content')
    wanted = (text_field.strip().lower(),) if text_field else TEXT_FIELDS
    if name := next((name for name in wanted if name in fields), None):
        return f"text in '{name}'", as_text(fields[name], f"'{name}'") or None
    raise BadRecord(
        f"no field called {' or '.join(wanted if text_field else KNOWN_FIELDS)}; "
        f"the record has {', '.join(map(repr, list(fields)[:10])) or 'no keys'}. Name the field with --text-field"
    )


def _folded(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BadRecord(f"{what} must be an object, not {type(value).__name__}")
    return {key.strip().lower(): item for key, item in value.items()}


def _content(value: Any) -> str:
    if isinstance(value, list):
        parts = [_folded(part, "a content part") for part in value]
        if any("text" not in part for part in parts):
            raise BadRecord("a message holds a part that is not text")
        return "".join(as_text(part["text"], "a content part") for part in parts)
    return as_text(value, "a message's content")


def _tool_call(call: Any) -> Message:
    fields = _folded(call, "a tool call")
    function = _folded(fields.get("function") or fields, "a tool call")
    name = as_text(function.get("name"), "a tool call's name")
    if not name:
        raise BadRecord("a tool call has no name")
    arguments = as_json(function.get("arguments") or {}, "a tool call's arguments")
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def _message(turn: Message) -> Message:
    speaker = str(turn.get("role") or turn.get("from")).strip().lower()
    if speaker not in ROLES:
        raise BadRecord(f"unknown role {speaker[:40]!r}; use system, user, assistant or tool")
    if not turn.keys() & {"content", "value", "tool_calls", "function_call"}:
        raise BadRecord("a message has no 'content' or 'value'")
    message: Message = {"role": ROLES[speaker], "content": _content(turn.get("content", turn.get("value")))}
    calls = turn.get("tool_calls") or turn.get("function_call")
    if speaker == "function_call":
        calls, message["content"] = message["content"], ""
    if parsed := as_list(calls, "tool calls"):
        message["tool_calls"] = [_tool_call(call) for call in parsed]
    if reasoning := as_text(turn.get("reasoning_content") or turn.get("reasoning"), "the reasoning"):
        message["reasoning_content"] = reasoning
    return message


def _conversation(raw_turns: Any, fields: dict[str, Any]) -> Conversation | None:
    turns = [_folded(turn, "a message") for turn in as_list(raw_turns, "the conversation")]
    messages = [_message(turn) for turn in turns]
    # MiniMind keeps the tools on the system message, the other styles beside the conversation.
    offered = (holder.get("tools") or holder.get("functions") for holder in (fields, *turns[:1]))
    tools = as_json(as_list(next(filter(None, offered), None), "tools"), "tools")
    if (system := as_text(fields.get("system"), "'system'")) and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    has_reply = any(m["role"] == "assistant" and (m["content"] or len(m) > 2) for m in messages)
    return Conversation(messages, tools or None) if has_reply else None


def _alpaca(fields: dict[str, Any]) -> Conversation | None:
    reply = next((name for name in ("output", "response") if name in fields), None)
    if reply is None:
        raise BadRecord("a record with 'instruction' needs 'output'")
    prompt = "\n".join(filter(None, (as_text(fields.get(name), f"'{name}'") for name in ("instruction", "input"))))
    pairs = [*as_list(fields.get("history"), "'history'"), [prompt, as_text(fields[reply], f"'{reply}'")]]
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRecord("'history' must be a list of [question, answer] pairs")
    turns = [
        {"role": role, "content": said}
        for pair in pairs
        for role, said in zip(("user", "assistant"), pair, strict=True)
    ]
    return _conversation(turns, fields)
