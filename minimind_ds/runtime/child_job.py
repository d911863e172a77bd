"""Run a job in processes of its own, none of which outlives the call."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO

POLL_SECONDS = 0.1


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """By default these signals end Python at once, with no `finally`."""
    numbers = (signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ()
    fatal = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def run_job(
    command: list[str],
    environment: dict[str, str],
    log: IO[str],
    timeout: float | None,
    progress: Callable[[], object] = lambda: None,
) -> int | None:
    """The exit status, or None if time ran out. The clock starts anew whenever the value of `progress` changes."""
    with _unwinding_on_signals():
        # A session of its own, since killing only the launcher would orphan the ranks.
        process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
        try:
            reached, since = progress(), time.monotonic()
            while process.poll() is None:
                if progress() != reached:
                    reached, since = progress(), time.monotonic()
                if timeout is not None and time.monotonic() - since >= timeout:
                    return None
                time.sleep(POLL_SECONDS)
            return process.returncode
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
