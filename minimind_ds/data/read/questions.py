"""What a record asks: the turns before a reply. Exchanges, preference pairs and prompts all begin with that."""

from __future__ import annotations

from minimind_ds.data.read.fields import Fields, as_list, as_text, as_words
from minimind_ds.data.read.formats import BadRecord
from minimind_ds.data.read.messages import ConversationBuilder, holds_turns

CHAT_FIELDS = ("conversations", "messages", "conversation")
QUESTION_FIELDS = ("instruction", "question", "prompt", "query", "problem", "input", "inputs", "human", "user")


def add_history(builder: ConversationBuilder, record: Fields) -> None:
    """Alpaca's earlier exchanges."""
    for pair in as_list(record.take("history"), "'history'"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadRecord("'history' must be a list of [question, answer] pairs")
        builder.add_exchange(as_text(pair[0], "a question in 'history'"), as_text(pair[1], "an answer in 'history'"))


def question_of(record: Fields) -> str:
    """The question, with Alpaca's input or Dolly's context below it."""
    parts = dict.fromkeys((str(record.first(QUESTION_FIELDS)), "input", "context"))
    return "\n".join(filter(None, (as_words(record.take(name), f"'{name}'") for name in parts)))


def add_context(builder: ConversationBuilder, record: Fields) -> None:
    """The record's turns, or else its history and question. Nothing if it has neither."""
    if holds_turns(record.peek("prompt")):
        builder.add_turns(record, "prompt")
    elif record.has(*CHAT_FIELDS):
        builder.add_turns(record, str(record.first(CHAT_FIELDS)))
    elif record.has(*QUESTION_FIELDS):
        add_history(builder, record)
        builder.add({"role": "user", "content": question_of(record)})
