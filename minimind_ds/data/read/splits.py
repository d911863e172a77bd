"""Which files of a data set are for training, for validation and for testing, by the `datasets` library's names."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import PurePosixPath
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
PROSE = re.compile(r"\.(md|txt|text)(\.\w+)?$", re.IGNORECASE)


def split_of(file: str) -> Split | None:
    """By its folders' names, and else by its own. A name with two of the words goes by the last."""
    for part in PurePosixPath(file.lower()).parts:
        for word in reversed(re.split(r"[-._ \d]+", part)):
            if split := next((split for split, words in WORDS.items() if re.fullmatch(words, word)), None):
                return split
    return None


def splits_among(name: str, files: Sequence[str], is_pattern: bool) -> dict[Split, list[str]]:
    """Empty if the files are all one. They are given by their paths within the data set `name`."""
    marks = {file: split_of(file) for file in files}
    if "train" not in marks.values():
        if is_pattern:  # it asks for these very files
            return {}
        # In a folder of manuals, testing.md is only another manual.
        marks = {file: None if PROSE.search(file) else mark for file, mark in marks.items()}
        marks = {file: mark or "train" for file, mark in marks.items()}
    if set(marks.values()) <= {"train", None}:
        return {}
    others = [file for file, mark in marks.items() if mark is None]
    if 2 * len(others) > len(files):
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
