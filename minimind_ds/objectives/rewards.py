"""Load reward functions, call them the way that TRL does, and refuse what they return if it is no reward."""

from __future__ import annotations

import copy
import math
import numbers
import runpy
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from minimind_ds.data.read.documents import PromptRecord
from minimind_ds.errors import InputError, RunError, first_line
from minimind_ds.objectives import built_in_rewards


class RewardError(RunError):
    """A reward function failed. No weight has changed since the last whole step."""


class Reward(NamedTuple):
    """A function f(prompts, completions, completion_ids, **columns) that returns a number for each completion."""

    name: str
    function: Callable[..., Any]


def load_reward(name: str) -> Reward:
    """A built-in one, or FILE.py:FUNCTION."""
    file, _, function = name.rpartition(":")
    if not file.endswith(".py"):
        return Reward(name, built_in_rewards.named(name))
    path = Path(file).expanduser()
    if not path.is_file():
        raise InputError(f"--reward {name}: there is no file {path}")
    sys.path.append(str(path.resolve().parent))  # so that it can import its neighbours, as a script can
    try:
        found = runpy.run_path(str(path)).get(function)
    except (Exception, SystemExit) as error:
        raise InputError(f"--reward {name}: {path} fails to load ({first_line(error)})") from None
    if not callable(found):
        raise InputError(f"--reward {name}: {path} has no function {function}")
    return Reward(name, found)


def total_rewards(rewards: list[Reward], record: PromptRecord, texts: list[str], ids: list[list[int]]) -> list[float]:
    """The sum of all `rewards`, for each reply of one group. A call never sees another group, so no layout matters."""
    is_plain = isinstance(record.as_given, str)
    arguments = {name: [value] * len(texts) for name, value in record.columns.items()} | {
        "prompts": [record.as_given] * len(texts),
        "completions": texts if is_plain else [[{"role": "assistant", "content": text}] for text in texts],
        "completion_ids": ids,
    }
    each = [_called(reward, copy.deepcopy(arguments), record.place) for reward in rewards]
    return [math.fsum(values) for values in zip(*each, strict=True)]


def _called(reward: Reward, arguments: dict[str, Any], place: str) -> list[float]:
    count = len(arguments["completions"])

    def failure(problem: str) -> RewardError:
        return RewardError(f"the reward {reward.name} {problem}, for the prompt at {place}. Mend it, and run again.")

    try:
        returned = reward.function(**arguments)
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise failure(f"raised {first_line(error)} in {frame.filename}, line {frame.lineno}") from None
    values = returned.tolist() if hasattr(returned, "tolist") else returned
    if not isinstance(values, list | tuple) or len(values) != count:
        raise failure(f"returned {repr(returned)[:80]}, not a list of {count} numbers")
    # As in TRL, None says that the function does not apply to this reply.
    values = [0.0 if value is None else value.tolist() if hasattr(value, "tolist") else value for value in values]
    for value in values:
        if not isinstance(value, numbers.Real) or not -1e30 < float(value) < 1e30:
            raise failure(f"returned {repr(value)[:80]}, not a finite number")
    return list(map(float, values))
