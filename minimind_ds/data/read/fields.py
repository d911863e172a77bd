"""A record's fields, with an account of which were read, and their values as text."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from minimind_ds.data.read.formats import MAX_RECORD_CHARACTERS, NOT_UNICODE, TOO_LONG, BadRecord, parse_json

_UNDECODED = re.compile("[\ud800-\udfff]")
_BOOLEANS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class Fields:
    """An object's fields, by names in any letter case. A null field is as good as an absent one."""

    def __init__(self, value: Any, what: str, path: str = "") -> None:
        """`what` names the object in errors, and `path` comes before its fields' names in the account."""
        if not isinstance(value, dict):
            raise BadRecord(f"{what} must be an object, not {type(value).__name__}")
        self._values = {key.strip().lower(): item for key, item in value.items()}
        self._path = path
        self._read: set[str] = set()
        self._inner: list[Fields] = []

    @property
    def names(self) -> list[str]:
        """Null ones included."""
        return list(self._values)

    def first(self, names: Iterable[str]) -> str | None:
        """The first of `names` that has a value; else the first that is there at all, null or empty."""
        present = [name for name in names if name in self._values]
        return next((name for name in present if not is_empty(self._values[name])), present[0] if present else None)

    def has(self, *names: str) -> bool:
        """Whether any of them has a value."""
        return any(not is_empty(self._values.get(name)) for name in names)

    def peek(self, name: str) -> Any:
        """The value, without counting it as read."""
        return self._values.get(name)

    def take(self, *names: str) -> Any:
        """The value of the `first` of `names`, which now counts as read."""
        name = self.first(names)
        if name is None:
            return None
        self._read.add(name)
        return self._values[name]

    def take_text(self, *names: str) -> str:
        """Does what `take` does, for a string."""
        return as_text(self.take(*names), f"'{self.first(names)}'")

    def take_verdict(self, *names: str) -> bool | None:
        """True or false, however it is spelt. Any other value is left unread."""
        verdicts = []
        for name in names:
            if name in self._values and (verdict := _BOOLEANS.get(str(self._values[name]).strip().lower())) is not None:
                self._read.add(name)
                verdicts.append(verdict)
        return all(verdicts) if verdicts else None

    def inner(self, value: Any, what: str, name: str) -> Fields:
        """An object within the field `name`, whose own fields join this account."""
        self._inner.append(Fields(value, what, f"{self._path}{name}."))
        return self._inner[-1]

    def unread(self) -> Iterator[tuple[str, Any]]:
        """The fields with a value that nothing has taken, those of inner objects too."""
        for name, value in self._values.items():
            if name not in self._read and not is_empty(value):
                yield self._path + name, value
        for inner in self._inner:
            yield from inner.unread()


def is_empty(value: Any) -> bool:
    """Null, or a string, list or object with nothing in it."""
    return value is None or (isinstance(value, str | list | dict) and not value)


def as_text(value: Any, what: str) -> str:
    """A valid string with LF for its line ends; empty for null and for mere white space."""
    if value is None:
        return ""
    if not isinstance(value, str):
        raise BadRecord(f"{what} must be a string, not {type(value).__name__}")
    if len(value) > MAX_RECORD_CHARACTERS:
        raise BadRecord(TOO_LONG)
    if not value.isascii() and _UNDECODED.search(value):
        raise BadRecord(NOT_UNICODE)
    return value.replace("\r\n", "\n") if value.strip() else ""


def as_lines(value: Any, what: str) -> str:
    """As `as_text`, where a list of strings is joined by newlines."""
    if isinstance(value, list) and all(line is None or isinstance(line, str) for line in value):
        value = "\n".join(line or "" for line in value)
    return as_text(value, what)


def as_words(value: Any, what: str) -> str:
    """As `as_lines`, where numbers, flags, objects and other lists are written as JSON."""
    has_parts = isinstance(value, list) and not all(line is None or isinstance(line, str) for line in value)
    return json_text(value, what) if has_parts or isinstance(value, int | float | dict) else as_lines(value, what)


def json_text(value: Any, what: str) -> str:
    """`value`, written as JSON."""
    try:
        return as_text(json.dumps(value, ensure_ascii=False), what)
    except TypeError as error:
        raise BadRecord(f"{what}: {error}") from None


def as_list(value: Any, what: str) -> list[Any]:
    """A list, one object, or either as JSON inside a string, which is how tables hold them."""
    if isinstance(value, str):
        value = parse_json(value) if value.strip() else None
        if isinstance(value, BadRecord):
            raise BadRecord(f"{what}: {value}")
    if value is not None and not isinstance(value, list | dict):
        raise BadRecord(f"{what} must be a list, not {type(value).__name__}")
    return [value] if isinstance(value, dict) else value or []


def as_json(value: Any, what: str) -> Any:
    """`value` itself, if a chat template can write it as JSON."""
    json_text(value, what)
    return value
