"""Tool calls in a model's text, in the form of MiniMind, Qwen and Hermes: JSON between <tool_call> tags."""

from __future__ import annotations

import json
import re
from typing import Any, NamedTuple

from minimind_ds.data.read.documents import Message
from minimind_ds.data.tokenize.chat import ChatFormat
from minimind_ds.data.tokenize.chat_audit import ChatAudit
from minimind_ds.errors import InputError

CALL = re.compile(r"\s*<tool_call>((?:(?!</?tool_call>).)*)(</tool_call>)?", re.DOTALL)
FORM = 'a tool call must be {"name": ..., "arguments": {...}} as JSON, between <tool_call> and </tool_call>'


class Call(NamedTuple):
    """One call that a model made."""

    name: str = ""
    arguments: dict[str, Any] | None = None  # None if the call is broken

    @classmethod
    def of(cls, name: Any, arguments: Any) -> Call:
        """The arguments may be JSON in a string, as OpenAI's are."""
        try:
            arguments = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
            json.dumps([name, arguments], ensure_ascii=False, allow_nan=False).encode()  # it must fit into a data file
        except (ValueError, RecursionError):
            return cls()
        return cls(name, arguments) if name and isinstance(name, str) and isinstance(arguments, dict) else cls()

    def as_saved(self) -> Message:
        """As it stands in a message's `tool_calls`."""
        return {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}


def _call_in(text: str) -> Call:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return Call()
    return Call.of(value.get("name"), value.get("arguments", {})) if isinstance(value, dict) else Call()


def parse_turn(text: str) -> tuple[Message, list[Call]]:
    """The turn as a message, and its calls. A broken call stays in the message's text, and so does one in a thought."""
    thought, closer, words = text.rpartition("</think>")
    calls: list[Call] = []

    def without(found: re.Match[str]) -> str:
        calls.append(_call_in(found[1]) if found[2] else Call())
        return found[0] if calls[-1].arguments is None else ""

    words, opener, open_thought = words.partition("<think>")
    message: Message = {
        "role": "assistant",
        "content": thought + closer + CALL.sub(without, words) + opener + open_thought,
    }
    if sound := [call.as_saved() for call in calls if call.arguments is not None]:
        message["tool_calls"] = sound
    return message, calls


def require_tool_template(chat: ChatFormat) -> None:
    """Refuse a template under which a model could not see its tools, call them in our form, and read the results."""
    probe = Call("lookup", {"city": "Oslo", "days": 2})
    turn = {"role": "assistant", "content": "", "tool_calls": [probe.as_saved()]}
    audit = ChatAudit(chat)
    if not (audit.writes_tools and audit.writes_calls and audit.writes_results):
        raise InputError(
            "--tools needs a chat template that writes tools, their calls and their results; this one does not"
        )
    written = chat.last_reply([{"role": "user", "content": "?"}, turn])
    if parse_turn(written)[1] != [probe]:
        raise InputError(f"--tools cannot read the calls of this chat template, which writes {written!r}: {FORM}")
