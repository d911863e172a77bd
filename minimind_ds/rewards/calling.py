"""Call a reward function the way that TRL does, and refuse what it returns if that is no reward."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

from minimind_ds.worker import CallFailed, awaited, user_function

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
    """In the worker: fail unless the file has that function."""
    user_function(path, name)


def call_user_function(path: Path, name: str, arguments: dict[str, Any], progress: Progress) -> Returned:
    """In the worker: `call`, for a function in a user's file."""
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
