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
TEXT_FILE = re.compile(r"\.(txt|text)(\.\w+)?$", re.IGNORECASE)
HELD_OUT_TEXT = re.compile(r"(.*[/.])?(test|valid|validation|val|dev|eval)\.te?xt(\.\w+)?", re.IGNORECASE)


def _named_by(part: str) -> Split | None:
    """A name with two of the words goes by the last."""
    words = [] if part.lower().endswith(".md") else re.split(r"[-._ \d]+", part.lower())  # testing.md is a manual
    found = (split for word in reversed(words) for split, own in WORDS.items() if re.fullmatch(own, word))
    return next(found, None)


def marks_of(files: Sequence[str]) -> dict[str, Split | None]:
    """Each file's split. Where a train split and another lie side by side, that decides; else the outermost name."""
    paths = {file: re.split(r"[/\\]", file) for file in files}
    shared = len(os.path.commonprefix([parts[:-1] for parts in paths.values()]))  # type: ignore[type-var, misc]
    inside: dict[tuple[str, ...], set[Split | None]] = {}  # the splits that each folder's entries are named by
    for parts in paths.values():
        for depth, part in enumerate(parts):
            inside.setdefault(tuple(parts[:depth]), set()).add(_named_by(part))
    divided = {folder for folder, marks in inside.items() if "train" in marks and marks - {"train", None}}

    def mark(parts: list[str]) -> Split | None:
        deciding = [part for depth, part in enumerate(parts) if tuple(parts[:depth]) in divided]
        return next(filter(None, map(_named_by, deciding[:1] + parts[shared:])), None)

    return {file: mark(parts) for file, parts in paths.items()}


def splits_among(name: str, files: Sequence[str], is_pattern: bool) -> dict[Split, list[str]]:
    """Empty if the files are all one. They are given by their paths within the data set `name`."""
    marks = marks_of(files)
    if "train" not in marks.values():
        if is_pattern:  # it asks for these very files
            return {}
        # Among manuals, dev-guide.txt is only another one.
        manuals = {file for file in files if TEXT_FILE.search(file) and not HELD_OUT_TEXT.fullmatch(file)}
        marks = {file: "train" if mark is None or file in manuals else mark for file, mark in marks.items()}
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
    """Those of the data set's splits that serve the purpose."""
    if purpose == "held out":
        return [split for split in splits if split != "train"]
    preferred = list(splits) if purpose == "any" and len(splits) == 1 else PREFERENCES.get(purpose, ())
    if found := [split for split in preferred if split in splits][:1]:
        return found
    listed = "; ".join(f"{split}: {name_some(files)}" for split, files in splits.items())
    lack = "has no train split" if purpose == "train" else "has several splits"
    raise InputError(f"{name} {lack}, so name the file to read. It has {listed}.")
