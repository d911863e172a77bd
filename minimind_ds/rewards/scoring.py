"""The rewards that --reward names, and what they make of one prompt's replies."""

from __future__ import annotations

import inspect
import math
import numbers
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

from minimind_ds.data.read.documents import Message, PromptRecord
from minimind_ds.errors import InputError, Paused, RunError
from minimind_ds.rewards import built_in
from minimind_ds.terminal import printable
from minimind_ds.worker import CallFailed, Worker, WorkerDied, awaited, file_and_function, user_function

MAX_REWARD = 1e30


class Progress(NamedTuple):
    """What a function's `trainer_state` says."""

    global_step: int = 0  # the steps that are done
    max_steps: int = 1
    epoch: float = 0.0


class Returned(NamedTuple):
    """What one call gave."""

    values: list[float | None]  # None says that the function does not apply to that reply
    metrics: dict[str, float]  # what it passed to `log_metric`


def require_user_function(path: Path, name: str) -> None:
    """This runs in the worker, and fails unless the file has that function."""
    user_function(path, name)


def call_user_function(path: Path, name: str, arguments: dict[str, Any], progress: Progress) -> Returned:
    """This runs in the worker, and does what `call` does for a function in a user's file."""
    return call(user_function(path, name), arguments, progress)


def call(function: Callable[..., Any], arguments: dict[str, Any], progress: Progress) -> Returned:
    """`function` may be async. It gets those of the `arguments` and of TRL's extras that it takes."""
    metrics: dict[str, float] = {}
    offered = arguments | {
        "trainer_state": SimpleNamespace(**progress._asdict()),
        "log_metric": lambda name, value: metrics.update({str(name): float(value)}),
        "log_extra": lambda column, values: None,  # it fills a table of TRL's, which we do not have
    }
    returned = awaited(function(**_taken_by(function, offered)))
    count, values = len(arguments["completions"]), _plain(returned)
    if not isinstance(values, list | tuple) or len(values) != count:
        raise CallFailed(f"returned {_shown(returned)}, not a list of {count} numbers")
    return Returned([_number(_plain(value)) for value in values], metrics)


def _taken_by(function: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    signature = inspect.signature(function)
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    taken = {name: value for name, value in offered.items() if takes_all or name in signature.parameters}
    try:
        signature.bind(**taken)
    except TypeError as error:
        raise CallFailed(f"cannot be called ({error}): its arguments may be {', '.join(offered)}") from None
    return taken


def _plain(value: Any) -> Any:
    """An array or a tensor as a list or a number."""
    return value.tolist() if hasattr(value, "tolist") else value


def _number(value: Any) -> float | None:
    if value is None:
        return None
    if not isinstance(value, numbers.Real) or not abs(cast(float, value)) < MAX_REWARD:
        raise CallFailed(f"returned {_shown(value)}, not a finite number under {MAX_REWARD:g}")
    return float(value)


def _shown(value: Any) -> str:
    is_huge = isinstance(value, int) and abs(value) >= MAX_REWARD
    return f"a number of {value.bit_length():,} bits" if is_huge else repr(value)[:80]


SLOW_CALL_SECONDS = 30
NAMED_AT_A_STOP_SECONDS = 2


class RewardError(RunError):
    """A reward function failed. No weight has changed since the last whole step."""


class Scores(NamedTuple):
    """These are the rewards of one prompt's replies. None stands where a reward does not apply."""

    totals: list[float | None]  # the weighted sums
    each: dict[str, list[float | None]]  # by the rewards' short names, unweighted
    metrics: dict[str, float]  # what the functions logged


class Rewards:
    """Users' functions run in a worker process, so that none can hang or crash the run."""

    def __init__(
        self, names: Sequence[str], weights: Sequence[float] = (), should_stop: Callable[[], str | None] = lambda: None
    ) -> None:
        """`should_stop` gives the reason for a stop request. After one, a call is given up with `Paused`."""
        self.names = list(names)
        self._weights = list(weights) or [1.0] * len(names)
        self._should_stop = should_stop
        self._worker = Worker()
        self._named_as_slow: set[str] = set()
        self._own = {name: found for name in names if (found := file_and_function("--reward", name))}
        self._built_in = {name: built_in.named(name) for name in names if name not in self._own}
        for name, (path, function) in self._own.items():
            if not function:
                raise InputError(f"--reward {name} names no function. Write {name}:FUNCTION.")
            try:
                self._in_worker(f"loading the reward {name}", require_user_function, path, function)
            except CallFailed as failure:
                raise InputError(f"--reward {name}: {path} {failure}") from None
        short = [str(self._own[name][1]) if name in self._own else name for name in names]
        self._short_names = short if len(set(short)) == len(short) else self.names

    def score(
        self,
        record: PromptRecord,
        replies: list[list[Message]],
        ids: list[list[int]],
        is_cut: list[bool],
        progress: Progress,
        as_messages: bool,
        are_labels: bool = False,
    ) -> Scores:
        """A call never sees another prompt's replies, so no layout matters.

        As in TRL, a plain question's replies are plain strings, unless they are wanted `as_messages`, for tools.
        """
        prompt = record.conversation.messages if as_messages else record.as_given
        arguments = {name: [value] * len(replies) for name, value in record.columns.items()} | {
            "prompts": [prompt] * len(replies),
            "completions": list(map(built_in.last_turn, replies)) if isinstance(prompt, str) else replies,
            "completion_ids": ids,
            "is_cut": is_cut,
        }
        for_built_in = arguments | {built_in.ARE_LABELS: are_labels}
        returned = [
            self._called(name, arguments if name in self._own else for_built_in, progress, record.place)
            for name in self.names
        ]
        weighted = [
            [
                weight * value
                for weight, one in zip(self._weights, returned, strict=True)
                if (value := one.values[place]) is not None
            ]
            for place in range(len(replies))
        ]
        return Scores(
            totals=[math.fsum(terms) if terms else None for terms in weighted],
            each={name: one.values for name, one in zip(self._short_names, returned, strict=True)},
            metrics={name: value for one in returned for name, value in one.metrics.items()},
        )

    def close(self) -> None:
        self._worker.close()

    def _called(self, name: str, arguments: dict[str, Any], progress: Progress, place: str) -> Returned:
        try:
            if name in self._built_in:
                return call(self._built_in[name], arguments, progress)
            activity = f"the reward {name}, for the prompt at {place},"
            return self._in_worker(activity, call_user_function, *self._own[name], arguments, progress)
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
