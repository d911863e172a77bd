"""Records whose turns are written out as one text: hh-rlhf's transcripts, and text that ChatML has formatted."""

from __future__ import annotations

import re
from typing import Any

from minimind_ds.data.read.documents import Message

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
