"""Real text with no download: the documentation and the source that ship inside this Python installation."""

from __future__ import annotations

import ast
import json
import platform
import sysconfig
import warnings
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from minimind_ds.files import atomic_file, locked

DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
NOT_PROSE = {"test", "tests", "idle_test", "site-packages", "dist-packages", "encodings", "lib2to3", "pydoc_data"}
MIN_CHARACTERS = 80
PASSAGE_CHARACTERS = 800


def _passages(text: str) -> Iterator[str]:
    passage = ""
    for paragraph in text.split("\n\n"):
        passage += paragraph + "\n\n"
        if len(passage) > PASSAGE_CHARACTERS:
            yield passage.strip()
            passage = ""
    yield passage.strip()


def _reference_passages() -> Iterator[str]:
    from pydoc_data.topics import topics

    return (passage for topic in topics.values() for passage in _passages(topic))


def _library_files() -> list[Path]:
    library = Path(sysconfig.get_path("stdlib"))
    return [
        file
        for entry in sorted(library.iterdir())
        if entry.name not in NOT_PROSE
        for file in (sorted(entry.rglob("*.py")) if entry.is_dir() else [entry])
        if file.suffix == ".py" and not NOT_PROSE.intersection(file.relative_to(library).parts)
    ]


def _docstrings() -> Iterator[str]:
    for file in _library_files():
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # old escapes in the library's own source
                tree = ast.parse(file.read_bytes())
        except (SyntaxError, ValueError):
            continue
        yield from (ast.get_docstring(node) or "" for node in ast.walk(tree) if isinstance(node, DOCUMENTED))


def write_demo_text(cache_dir: Path) -> Path:
    """The documentation."""
    return _written_once(cache_dir, "documentation", chain(_reference_passages(), _docstrings()))


def write_library_source(cache_dir: Path) -> Path:
    """The standard library's source, which is some millions of tokens."""
    texts = (file.read_text("utf-8", "replace") for file in _library_files())
    return _written_once(cache_dir, "source", chain.from_iterable(map(_passages, texts)))


def _written_once(cache_dir: Path, name: str, passages: Iterator[str]) -> Path:
    path = cache_dir / f"python-{platform.python_version()}-{name}.jsonl"
    with locked(path):  # every rank asks for it
        if not path.is_file():
            texts = dict.fromkeys(passages)
            usable = (text for text in texts if len(text) >= MIN_CHARACTERS and text.replace("\n", "").isprintable())
            with atomic_file(path) as partial:
                partial.write_text("".join(json.dumps({"text": text}) + "\n" for text in usable), encoding="utf-8")
    return path
