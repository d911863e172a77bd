"""Failures that reach the user as one message and an exit status, with no traceback."""

from __future__ import annotations

import difflib
import shlex
from collections.abc import Iterable, Sequence

from minimind_ds.terminal import masked

MAX_NAMED = 10


class MinimindError(Exception):
    """The base of all our errors."""

    exit_status = 1
    # Every rank meets most errors alike, and then only one of them prints it.
    on_every_rank = True

    def __init__(self, message: str = "") -> None:
        super().__init__(masked(message))


class InputError(MinimindError):
    """Bad input or settings. The message names the file, line or key, and the fix."""

    exit_status = 2


class RunError(MinimindError):
    """A run or a check failed."""


class BadWeights(RunError):
    """A run has diverged, or has learnt nothing. After any other failure its checkpoints are sound."""


class RankError(RunError):
    """A failure that the other ranks know nothing of."""

    on_every_rank = False


class Paused(MinimindError):
    """A signal or the time limit stopped the run, and the same command continues it."""

    exit_status = 75


def missing_extra(package: str, purpose: str) -> InputError:
    """Returns the error for an optional package that `purpose` needs."""
    return InputError(f"{purpose} needs the {package} package. Install it with: pip install {shlex.quote(package)}")


def first_line(error: BaseException) -> str:
    """Another library's exception, short enough to stand inside a message of ours."""
    line = masked(str(error)).strip().partition("\n")[0]
    return f"{type(error).__name__}: {line[:200]}"


def name_some(names: Sequence[str], most: int = MAX_NAMED) -> str:
    """The first few."""
    return ", ".join(names[:most]) + (", ..." if len(names) > most else "")


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message that names the nearest of `known`, if any is near."""
    close = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f"; did you mean {close[0]}?" if close else ""
