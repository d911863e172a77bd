"""The files of --model-code. Only a file that the command names is ever run, and a model knows its own by a digest."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from minimind_ds.errors import InputError, MinimindError, first_line
from minimind_ds.files import json_digest
from minimind_ds.model.shape import ModelCode
from minimind_ds.worker import import_file

COPY = "model_code.py"  # in a changed model's folder, for people to read


class CodeFile(NamedTuple):
    path: Path
    text: str
    modify: Callable[[Any], object]


_allowed: dict[str, CodeFile] = {}  # by digest


def allow(names: Sequence[str]) -> list[ModelCode]:
    """Runs these files. From now on, this process builds the models that they have changed, and no other such."""
    files, codes = {}, []
    for name in names:
        path = Path(name).expanduser().absolute()
        try:
            text = path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"cannot read --model-code {name} ({first_line(error)})") from None
        digest = json_digest(text.strip())[:16]
        # It is run only once, since new classes would make the compiler start over.
        files[digest] = _allowed.get(digest) or _run(path, text)
        codes.append(ModelCode(digest))
    _allowed.clear()
    _allowed.update(files)
    return codes


def _run(path: Path, text: str) -> CodeFile:
    with blamed_on(path):
        modify = getattr(import_file(path), "modify", None)
    if not callable(modify):
        raise InputError(f"--model-code {path} has no function modify(model)")
    return CodeFile(path, text, modify)


def file_of(code: ModelCode, folder: Path | None = None) -> CodeFile:
    """Refuses a model, which may lie in `folder`, unless the command has named its file."""
    if code.digest not in _allowed:
        given = "The file that is named differs from it." if _allowed else "Name that file as --model-code."
        copy = f" The model's folder has a copy, {folder / COPY}; read it before you run it." if folder else ""
        raise InputError(
            f"this model was changed by a file of code, without which it cannot be computed. {given}{copy}"
        )
    return _allowed[code.digest]


@contextmanager
def blamed_on(path: Path) -> Iterator[None]:
    """Turns an exception into a message that names the last line of the file that it came through."""
    try:
        yield
    except MinimindError:
        raise
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f", line {lines[-1]}" if lines else ""
        raise InputError(f"--model-code {path}{place}: {first_line(error)}") from None
