"""The wish to save and stop: from a signal, the time limit, or the end of the launcher."""

from __future__ import annotations

import os
import signal
import threading
import time
from contextlib import suppress
from typing import Any

import psutil

from minimind_ds.errors import Paused

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
LAUNCHER_CHECK_SECONDS = 0.5  # each check reads /proc, which is too slow for every micro-batch


class StopRequest:
    """As a context manager it catches the stop signals. Others ask `reason` when they can stop safely."""

    def __init__(self, time_limit: float | None = None) -> None:
        self._reason: str | None = None
        # The margin is for the micro-batch under way and the save.
        margin = min(60.0, max(5.0, time_limit / 10), time_limit / 2) if time_limit else 0.0
        self._deadline = time.monotonic() + time_limit - margin if time_limit else float("inf")
        self._replaced_handlers: dict[int, Any] = {}
        self._next_launcher_check = 0.0
        self._launchers = self._find_launchers()

    def __enter__(self) -> StopRequest:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
                if not under_nohup:
                    self._replaced_handlers[number] = signal.signal(number, self._on_signal)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._replaced_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def _on_signal(self, number: int, frame: object) -> None:
        self.request(signal.Signals(number).name)

    def request(self, reason: str) -> None:
        """The first reason given is the one that stays."""
        self._reason = self._reason or reason

    @property
    def reason(self) -> str | None:
        """Why the run should stop; None while it should not."""
        if time.monotonic() >= self._deadline:
            self.request("the time limit")
        if time.monotonic() >= self._next_launcher_check:
            self._next_launcher_check = time.monotonic() + LAUNCHER_CHECK_SECONDS
            if any(_has_ended(launcher) for launcher in self._launchers):
                self.request("the end of the launcher")
        return self._reason

    def raise_if_requested(self) -> None:
        """For the time before step 1, when there is nothing to save."""
        if self.reason:
            raise Paused(f"stopped by {self.reason} before training began. The same command starts again.")

    def _find_launchers(self) -> list[psutil.Process]:
        """`deepspeed` passes no signal on: it dies alone, and leaves its helper and the ranks running."""
        with suppress(psutil.Error):
            parent = psutil.Process(os.getppid())
            if "deepspeed.launcher.launch" in parent.cmdline():
                outer = psutil.Process(parent.ppid() or parent.pid)
                if outer.pid == 1 and "deepspeed" not in " ".join(outer.cmdline()):
                    self.request("the end of the launcher")
                return [parent, outer]
            if "TORCHELASTIC_RUN_ID" in os.environ:
                return [parent]
        return []


def _has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
