"""Find what a chat template leaves out of a conversation, and which replies may therefore be trained on."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace

from minimind_ds.data.read.documents import Conversation, Message
from minimind_ds.data.read.formats import BadRecord
from minimind_ds.data.tokenize.chat import ChatFormat, Rendered

THOUGHT_TAGS = re.compile(r"</?think>")
MARK = "zq7mark"  # text that a template has no reason to write by itself
Losses = Counter[str]


class ChatAudit:
    def __init__(self, chat: ChatFormat) -> None:
        self.chat = chat
        question = {"role": "user", "content": "?"}
        call = {"type": "function", "function": {"name": MARK, "arguments": {MARK: MARK}}}
        plain_call = {"type": "function", "function": {"name": "f", "arguments": {}}}
        tool = {"name": MARK, "description": MARK, "parameters": {"type": "object", "properties": {}}}
        self.writes_calls = self._writes([question, {"role": "assistant", "content": "", "tool_calls": [call]}])
        self.writes_tools = self._writes([question], [{"type": "function", "function": tool}])
        self.writes_results = self._writes(
            [
                question,
                {"role": "assistant", "content": "", "tool_calls": [plain_call]},
                {"role": "tool", "content": MARK},
            ]
        )

    def _writes(self, messages: list[Message], tools: list[Message] | None = None) -> bool:
        try:
            return MARK in self.chat.text(messages, tools)
        except BadRecord:
            return True  # it may only dislike our probe; if it refuses a real conversation, that is reported

    def render(self, conversation: Conversation) -> tuple[Rendered | None, Losses]:
        """The text with only the replies to train on marked, or None if there are none; and the losses, by kind."""
        rendered = self.chat.render(conversation)
        losses = Losses()
        untrained = set(conversation.untrained)
        if conversation.tools and not self.writes_tools:
            losses["lost tools"] += 1
        for place, message in enumerate(conversation.messages):
            loss = self._loss_of(message, rendered.text)
            # Qwen3's template, for one, means a model to see no thoughts from before the last question.
            if loss == "lost reasoning" and any(later["role"] == "user" for later in conversation.messages[place:-1]):
                loss = "earlier reasoning"
            if loss:
                losses[loss] += 1
            if loss in ("lost tool call", "lost content"):
                untrained.add(place)
        replies = conversation.replies
        if untrained.isdisjoint(replies):
            spans = rendered.replies
        elif len(rendered.replies) == len(replies):
            spans = [span for place, span in zip(replies, rendered.replies, strict=True) if place not in untrained]
        else:
            spans = []  # the template merges or splits turns, so we cannot tell which text to leave out
        return (replace(rendered, replies=spans) if spans else None), losses

    def _loss_of(self, message: Message, text: str) -> str | None:
        if message.get("tool_calls") and not self.writes_calls:
            return "lost tool call"
        if message["role"] == "tool":  # templates often quote a result, so it cannot be looked for
            return None if self.writes_results else "lost content"
        *thoughts, words = THOUGHT_TAGS.split(message["content"])
        if words.strip() not in text:
            return "lost content"
        if any(thought.strip() not in text for thought in (*thoughts, message.get("reasoning_content", ""))):
            return "lost reasoning"
        return None
