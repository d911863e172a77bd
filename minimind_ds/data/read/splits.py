"""Which files of a data set are for training, for validation and for testing, by the `datasets` library's names."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import Literal

from minimind_ds.errors import InputError, name_some

Split = Literal["train", "validation", "test"]
# What a command wants: a split; both that are not trained on; or "any", if it cannot tell.
Purpose = Literal["train", "validation", "test", "held out", "any"]

WORDS: dict[Split, str] = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
# The first of these that a data set has is taken.
PREFERENCES: dict[Purpose, tuple[Split, ...]] = {
    "train": ("train",),
    "validation": ("validation", "test", "train"),
    "test": ("test", "validation", "train"),
}
TEXT_FILE = re.compile(r"\.te?xt(\.\w+)?$", re.IGNORECASE)


def _words(part: str) -> list[str]:
    return list(filter(None, re.split(r"[-._ \d]+", TEXT_FILE.sub("", part.lower()))))


def _split_of(word: str) -> Split | None:
    return next((split for split, own in WORDS.items() if re.fullmatch(own, word)), None)


def _named_by(part: str) -> Split | None:
    """A name with two of the words goes by the last."""
    words = [] if part.lower().endswith(".md") else _words(part)  # testing.md is a manual
    return next(filter(None, map(_split_of, reversed(words))), None)


def _splits_of_entries(names: set[str]) -> dict[str, Split | None]:
    """Finds the splits among the entries of one folder.

    Prose has ordinary names, such as blood_test.txt. So a text file is a split only if that is all that its name says,
    or if a neighbour's name differs from it in nothing else, as wiki.train.txt and wiki.test.txt do.
    """
    marks = {name: _named_by(name) for name in names}
    others = {name: tuple(word for word in _words(name) if not _split_of(word)) for name in names}
    alike: dict[tuple[str, ...], set[Split | None]] = {}
    for name, mark in marks.items():
        alike.setdefault(others[name], set()).add(mark)
    prose = {
        name for name in names if TEXT_FILE.search(name) and others[name] and len(alike[others[name]] - {None}) < 2
    }
    return marks | dict.fromkeys(prose)


def marks_of(files: Sequence[str]) -> dict[str, Split | None]:
    """Each file's split. Where a train split and another lie side by side, that decides; else the outermost name."""
    paths = {file: re.split(r"[/\\]", file) for file in files}
    shared = len(os.path.commonprefix([parts[:-1] for parts in paths.values()]))  # type: ignore[type-var, misc]
    entries: dict[tuple[str, ...], set[str]] = {}
    for parts in paths.values():
        for depth, part in enumerate(parts):
            entries.setdefault(tuple(parts[:depth]), set()).add(part)
    inside = {folder: _splits_of_entries(names) for folder, names in entries.items()}
    divided = {folder for folder, marks in inside.items() if {"train"} < set(marks.values()) - {None}}

    def mark(parts: list[str]) -> Split | None:
        own = [inside[tuple(parts[:depth])][part] for depth, part in enumerate(parts)]
        deciding = [split for depth, split in enumerate(own) if tuple(parts[:depth]) in divided]
        return next(filter(None, deciding[:1] + own[shared:]), None)

    return {file: mark(parts) for file, parts in paths.items()}


def splits_among(name: str, files: Sequence[str], is_pattern: bool) -> dict[Split, list[str]]:
    """Empty if the files are all one. They are given by their paths within the data set `name`."""
    marks = marks_of(files)
    if "train" not in marks.values():
        if is_pattern:  # it asks for these very files
            return {}
        marks = {file: mark or "train" for file, mark in marks.items()}
    if set(marks.values()) <= {"train", None}:
        return {}
    others = [file for file, mark in marks.items() if mark is None]
    if len(others) >= len(files) - len(others):
        raise InputError(
            f"{name} has files that are named like splits ({name_some([file for file in files if marks[file]])}), "
            f"and {len(others):,} that are not. Name the files or the folders to read."
        )
    return {split: own for split in WORDS if (own := [file for file in files if marks[file] == split])}


def chosen(name: str, splits: dict[Split, list[str]], purpose: Purpose) -> list[Split]:
    """Returns those of the data set's splits that serve the purpose."""
    if purpose == "held out":
        return [split for split in splits if split != "train"]
    preferred = list(splits) if purpose == "any" and len(splits) == 1 else PREFERENCES.get(purpose, ())
    if found := [split for split in preferred if split in splits][:1]:
        return found
    listed = "; ".join(f"{split}: {name_some(files)}" for split, files in splits.items())
    lack = "has no train split" if purpose == "train" else "has several splits"
    raise InputError(f"{name} {lack}, so name the file to read. It has {listed}.")
