"""Compare two formulas by math-verify. It runs in a worker, since no signal can stop sympy inside a huge power."""

from __future__ import annotations

import functools
import logging
import os
import re
import threading
from dataclasses import replace

from minimind_ds.errors import RunError
from minimind_ds.rewards.numbers import UNITS
from minimind_ds.worker import CallFailed, Worker, time_limit

TIMEOUT_SECONDS = 5
MAX_CHARACTERS = 1000
COMPARED_DIGITS = 1000  # with math-verify's 15, all very small numbers are equal
_UNIT_NAMES = "|".join(name for name in UNITS if len(name) > 1 and name not in ("mg", "am", "pm"))
UNIT = re.compile(rf"(?<=[\d}} ])(square |cubic )?({_UNIT_NAMES}|unit|degree|radian)s?(\^\{{?[23]\}}?)?$")
_lock = threading.Lock()


def _compare(expected: str, given: str) -> bool:
    """This runs in the worker."""
    from math_verify import LatexExtractionConfig, parse, verify

    logging.disable(logging.WARNING)  # it would warn that its own time-outs are off
    # It would also cut off variables that could be units, such as the h of x+2h.
    config = LatexExtractionConfig(
        normalization_config=replace(LatexExtractionConfig().normalization_config, units=False)
    )
    # In a box, the whole text is the formula. Else math-verify would search it for one.
    sides = (parse(f"\\boxed{{{UNIT.sub('', text)}}}", [config], parsing_timeout=None) for text in (expected, given))
    return bool(verify(*sides, numeric_precision=COMPARED_DIGITS, timeout_seconds=None))


@functools.cache
def _worker_of(process: int) -> Worker:
    """A forked process needs one of its own."""
    return Worker()


@functools.lru_cache(maxsize=4096)
def are_equal(expected: str, given: str) -> bool:
    """The answer is also false if deciding takes too long."""
    if not given or len(given) > MAX_CHARACTERS:
        return False
    with _lock:
        worker = _worker_of(os.getpid())
        if not worker.is_running:  # the time that the imports take is not the comparison's
            try:
                worker.call(_compare, "x", "x")
            except CallFailed as failure:
                worker.close()
                raise RunError(f"math-verify, which compares formulas, {failure}. Install it again.") from None
        try:
            return worker.call(_compare, expected, given, while_waiting=time_limit(TIMEOUT_SECONDS))
        except CallFailed:
            return False
