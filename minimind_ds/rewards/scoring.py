"""The rewards that --reward names, and what they make of one prompt's replies."""

from __future__ import annotations

import copy
import math
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from minimind_ds.data.read.documents import PromptRecord
from minimind_ds.errors import InputError, Paused, RunError
from minimind_ds.files import file_digest, json_digest
from minimind_ds.rewards import built_in, calling
from minimind_ds.rewards.calling import Progress, Returned
from minimind_ds.terminal import printable
from minimind_ds.worker import CallFailed, Worker, WorkerDied

SLOW_CALL_SECONDS = 30
NAMED_AT_A_STOP_SECONDS = 2


class RewardError(RunError):
    """A reward function failed. No weight has changed since the last whole step."""


class Scores(NamedTuple):
    """For one prompt's replies."""

    totals: list[float | None]  # None where no reward applies
    figures: dict[str, float]  # what the functions logged


def _file_and_function(name: str) -> tuple[Path, str] | None:
    """None for a built-in reward."""
    file, _, function = name.rpartition(":")
    if not file.endswith(".py"):
        built_in.named(name)
        return None
    path = Path(file).expanduser().absolute()
    if not path.is_file():
        raise InputError(f"--reward {name}: there is no file {path}")
    return path, function


def digest_of_rewards(names: Sequence[str]) -> str:
    """Of the user's files among them; empty if there are none. A name that stands for no reward is refused."""
    files = [found[0] for found in map(_file_and_function, names) if found]
    return json_digest(list(map(file_digest, files)))[:16] if files else ""


class Rewards:
    """Users' functions run in a worker process, so that none can hang or crash the run."""

    def __init__(self, names: Sequence[str], should_stop: Callable[[], str | None] = lambda: None) -> None:
        """`should_stop` gives the reason for a stop request. After one, a call is given up with `Paused`."""
        self.names = list(names)
        self._should_stop = should_stop
        self._worker = Worker()
        self._named_as_slow: set[str] = set()
        self._own = {name: found for name in names if (found := _file_and_function(name))}
        self._built_in = {name: built_in.named(name) for name in names if name not in self._own}
        for name, (path, function) in self._own.items():
            try:
                self._in_worker(f"loading the reward {name}", calling.require_user_function, path, function)
            except CallFailed as failure:
                raise InputError(f"--reward {name}: {path} {failure}") from None

    def score(self, record: PromptRecord, texts: list[str], ids: list[list[int]], progress: Progress) -> Scores:
        """A call never sees another prompt's replies, so no layout matters."""
        is_plain = isinstance(record.as_given, str)
        arguments = {name: [value] * len(texts) for name, value in record.columns.items()} | {
            "prompts": [record.as_given] * len(texts),
            "completions": texts if is_plain else [[{"role": "assistant", "content": text}] for text in texts],
            "completion_ids": ids,
        }
        each = [self._called(name, arguments, progress, record.place) for name in self.names]
        given = (
            [value for value in values if value is not None]
            for values in zip(*(one.values for one in each), strict=True)
        )
        figures = {f"metric/{name}": value for one in each for name, value in one.metrics.items()}
        return Scores([math.fsum(values) if values else None for values in given], figures)

    def close(self) -> None:
        self._worker.close()

    def _called(self, name: str, arguments: dict[str, Any], progress: Progress, place: str) -> Returned:
        try:
            if name in self._built_in:
                return calling.call(self._built_in[name], copy.deepcopy(arguments), progress)
            activity = f"the reward {name}, for the prompt at {place},"
            return self._in_worker(activity, calling.call_user_function, *self._own[name], arguments, progress)
        except CallFailed as failure:
            raise RewardError(
                f"the reward {name} {failure}, for the prompt at {place}. Mend it, and run again."
            ) from None

    def _in_worker(self, activity: str, function: Callable[..., Any], *arguments: Any) -> Any:
        def while_waiting(seconds: float) -> None:
            reason = self._should_stop()
            if seconds > (NAMED_AT_A_STOP_SECONDS if reason else SLOW_CALL_SECONDS):
                self._name_as_slow(activity, seconds)
            if reason:
                raise Paused(f"stopped by {reason}. The same command goes on.")

        try:
            return self._worker.call(function, *arguments, while_waiting=while_waiting)
        except WorkerDied as death:
            if death.status == -signal.SIGTERM:  # Slurm and systemd send it to every process of a job
                signal.raise_signal(signal.SIGTERM)
                while_waiting(0)
            raise

    def _name_as_slow(self, activity: str, seconds: float) -> None:
        """Straight to the screen, since the rank that waits may not be the one that speaks."""
        if activity not in self._named_as_slow:
            self._named_as_slow.add(activity)
            with suppress(OSError):
                print(printable(f"warning: {activity} has not returned after {seconds:.0f} s"), file=sys.stderr)
