"""Whether a field called `label` is a verdict on the reply, where 0 drops the record, or a class like any other."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from minimind_ds.data.read.documents import Conversation, texts_of
from minimind_ds.data.read.formats import BadRecord, wrapped_list
from minimind_ds.data.read.records import Reading

FLAGS = ("true", "false")


def _label_of(record: Any) -> str | None:
    fields = record.items() if isinstance(record, dict) else ()
    value = next((value for name, value in fields if name.strip().lower() == "label"), None)
    return None if value in (None, "") else str(value).strip().lower().removesuffix(".0")


def may_be_a_class(record: Any) -> bool:
    """True and false are always verdicts."""
    return _label_of(record) not in (None, *FLAGS)


def without_label(record: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy of the record."""
    return {name: value for name, value in record.items() if name.strip().lower() != "label"}


def has_classes(values: Iterable[Any], interpret: Callable[[Any], Reading]) -> bool:
    """If the label has other values than 0 and 1 too, or if each of those always comes with one reply."""
    replies: dict[str, set[str]] = {}
    count = 0
    for value in values:
        for record in value[wrapped] if (wrapped := wrapped_list(value)) else [value]:
            if (label := _label_of(record)) is None:
                continue
            if label not in ("0", "1", *FLAGS):
                return True
            count += 1
            if len(own := replies.setdefault(label, set())) < 2:
                with suppress(BadRecord):
                    document = interpret(without_label(record)).document
                    own.add(texts_of(document)[-1] if isinstance(document, Conversation) else "")
    return count > 2 and replies.keys() == {"0", "1"} and all(len(own) == 1 for own in replies.values())
