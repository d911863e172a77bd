"""The file that `generate --data` writes, and the note beside it by which the same command goes on."""

from __future__ import annotations

import bisect
import heapq
import json
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from minimind_ds import files
from minimind_ds.config.settings import flag_name
from minimind_ds.errors import InputError
from minimind_ds.privacy import keep_private

FORMAT_VERSION = 1
NOTE_SECONDS = 1.0
OPENINGS = (b'{"messages": [', b'{"prompt": [')  # of the lines
Line = dict[str, Any]


class Note(BaseModel):
    """It never claims more than the file durably holds. docs/contributing/formats.md describes it."""

    format_version: int = FORMAT_VERSION
    settings: dict[str, Any]
    done: int = 0  # the prompts before this one have been tried
    lines: int = 0  # that they gave
    failed: list[int] = []  # those of them to try again
    is_closed: bool = False  # whether the command ended in good order, so that no further line can be its own

    def is_open(self, prompt: int) -> bool:
        """Whether that prompt is still to be answered."""
        place = bisect.bisect_left(self.failed, prompt)
        return prompt >= self.done or self.failed[place : place + 1] == [prompt]


def _encoded(lines: Iterable[Line]) -> bytes:
    return "".join(json.dumps(line, ensure_ascii=False, default=str) + "\n" for line in lines).encode(errors="replace")


class ReplyFile:
    """Lines are appended in the order of their prompts. Locked until `close`."""

    def __init__(self, path: Path, settings: dict[str, Any], out: Path) -> None:
        """`settings` is all that decides the lines. `out` is `path`, or the table that is made from it."""
        self._out = out
        self._path, self._note_path = path, files.sibling(path, ".progress.json")
        lock = files.try_lock(files.sibling(path, ".lock"))
        if lock is None:
            raise InputError(f"another process is writing {out}. Stop it, or choose another --out.")
        self._lock = lock
        try:
            self._late: dict[int, list[Line]] = {}  # for prompts that had failed, which belong between the lines
            self.note = self._earlier_note(json.loads(json.dumps(settings)))
            self._drop_unnoted_lines()
            self.note.is_closed = False
            keep_private(path)
        except BaseException:
            lock.release()
            raise
        files.write_json(self._note_path, self.note.model_dump())
        self._noted_at = time.monotonic()
        self._is_writing = False  # it stays true if a full disk or Ctrl-C interrupts a write

    def add(self, prompt: int, lines: list[Line] | None) -> None:
        """None says that the prompt failed, and is to be tried again."""
        note = self.note
        if prompt < note.done:
            if lines is not None:
                self._late[prompt] = lines
        else:
            self._is_writing = True
            with files.naming(self._path), self._path.open("ab") as file:
                file.write(_encoded(lines or []))
            note.done, note.lines = prompt + 1, note.lines + len(lines or [])
            if lines is None:
                note.failed.append(prompt)
            self._is_writing = False
        # Putting lines in between copies the file, so more of those are collected first.
        if time.monotonic() - self._noted_at > NOTE_SECONDS * (60 if self._late else 1):
            self._save()

    def lines(self) -> Iterator[tuple[int, Line]]:
        """Yields all lines so far, each with its prompt's number."""
        self._save()
        return ((prompt, json.loads(line)) for prompt, line in self._lines())

    def close(self) -> None:
        try:
            self.note.is_closed = not self._is_writing
            self._save()
        finally:
            self._lock.release()

    def _save(self) -> None:
        note = self.note
        self._path.open("ab").close()
        if self._late:
            late = ((prompt, _encoded(lines)) for prompt, lines in self._late.items())
            with files.atomic_file(self._path) as partial, partial.open("wb") as file:
                file.writelines(text for _, text in heapq.merge(self._lines(), late, key=lambda line: line[0]))
            note.lines += sum(map(len, self._late.values()))
            note.failed, self._late = [prompt for prompt in note.failed if prompt not in self._late], {}
        files.sync(self._path)
        files.write_json(self._note_path, note.model_dump())
        self._noted_at = time.monotonic()

    def _earlier_note(self, settings: dict[str, Any]) -> Note:
        if self._path.is_dir():
            raise InputError(f"--out {self._path} is a folder. Name a file, such as replies.jsonl.")
        has_lines = self._path.exists() and self._path.stat().st_size > 0
        if not self._path.exists() or (not has_lines and not self._note_path.exists()):
            return Note(settings=settings)
        if not self._note_path.exists():
            raise InputError(f"{self._path} exists, and `generate` has no note of writing it. Choose another --out.")
        saved = files.read_json(self._note_path)
        files.require_format(saved, FORMAT_VERSION, self._note_path)
        try:
            note = Note.model_validate(saved)
        except ValidationError:
            raise InputError(f"{self._note_path} is damaged. Choose another --out.") from None
        changed = [flag_name(name) for name in settings if settings[name] != note.settings.get(name)]
        if changed and has_lines:
            raise InputError(
                f"{self._out} was begun with another {', '.join(changed).replace('--model', 'model')}. "
                f"Restore that to go on, choose another --out, or delete {self._path} to start again."
            )
        return Note(settings=settings) if changed else note

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        """Each with its prompt's number. What a kill has cut off comes last of all."""
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                prompt = self._prompt_of(line)
                if prompt is None or (self.note.is_closed and self.note.is_open(prompt) and not self._late):
                    raise InputError(
                        f"{self._path}, line {number}: `generate` did not write this, so the file was changed since. "
                        "It is left as it is. Choose another --out, or move that line elsewhere."
                    )
                yield prompt, line

    def _prompt_of(self, line: bytes) -> int | None:
        """Returns None for a line that cannot be ours."""
        try:
            prompt = int(json.loads(line)["prompt_index"])
        except (KeyError, TypeError):
            return None
        except ValueError:  # a kill may have cut it off
            is_ours = any(opening.startswith(line[: len(opening)]) for opening in OPENINGS)
            return self.note.done if is_ours and not line.endswith(b"\n") else None
        return prompt if line.endswith(b"\n") else self.note.done

    def _drop_unnoted_lines(self) -> None:
        """Those of prompts that the note has not got to. They are made again, and come out the same."""
        if not self._path.exists():
            return
        lines = size = 0
        is_only_the_end = True
        for count, (prompt, line) in enumerate(self._lines()):
            if not self.note.is_open(prompt):
                is_only_the_end &= count == lines
                lines, size = lines + 1, size + len(line)
        if lines != self.note.lines:
            raise InputError(
                f"{self._path} has {lines:,} of the {self.note.lines:,} lines that `generate` wrote, so it was "
                "changed since. Choose another --out, or delete it to start again."
            )
        if size == self._path.stat().st_size:
            return
        if is_only_the_end:
            os.truncate(self._path, size)
            return
        with files.atomic_file(self._path) as partial, partial.open("wb") as file:
            file.writelines(line for prompt, line in self._lines() if not self.note.is_open(prompt))
