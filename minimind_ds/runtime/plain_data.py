"""What ranks send each other. The store that carries it has no password, so it is read as data and never as code."""

from __future__ import annotations

import dataclasses
import io
import pickle
from typing import Any

from pydantic import BaseModel

from minimind_ds.errors import MinimindError, RankError

PACKAGE = __name__.partition(".")[0]
STANDARD_TYPES = {("pathlib", "PosixPath"), ("pathlib._local", "PosixPath")}


class _PlainUnpickler(pickle.Unpickler):
    """A pickle runs code by naming a function. This one may name only paths, and our own records and errors."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in STANDARD_TYPES:
            return super().find_class(module, name)
        if module.startswith(f"{PACKAGE}.") and "." not in name:
            found = super().find_class(module, name)
            is_ours = isinstance(found, type) and found.__module__ == module
            if is_ours and (dataclasses.is_dataclass(found) or issubclass(found, tuple | BaseModel | MinimindError)):
                return found
        raise RankError(f"a message between the ranks names {module}.{name}, which is no plain data, and was refused")


def encode(value: Any) -> bytes:
    """Numbers, texts, paths, their containers, and our own records of those."""
    return pickle.dumps(value)


def decode(data: bytes) -> Any:
    """What `encode` was given."""
    return _PlainUnpickler(io.BytesIO(data)).load()
