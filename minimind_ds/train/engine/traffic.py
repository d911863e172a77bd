"""What a rank sends in a step, and how long it waits for the others."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from minimind_ds.runtime.device import Stopwatch


class Traffic:
    """It counts only between `begin_step` and `end_step`, so evaluations and checkpoints are left out."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._is_in_a_step = False
        self._bytes = 0
        self._waits: list[Stopwatch] = []

    def begin_step(self) -> None:
        self._is_in_a_step, self._bytes = True, 0

    def add(self, sent_bytes: float) -> None:
        self._bytes += round(sent_bytes)

    @contextmanager
    def waiting(self, on_host: bool = False) -> Iterator[None]:
        """This goes around a wait for other ranks. It is the device that waits, unless it is `on_host`."""
        watch = Stopwatch(torch.device("cpu") if on_host else self._device)
        yield
        watch.stop()
        if self._is_in_a_step:
            self._waits.append(watch)

    def end_step(self) -> tuple[int, float]:
        """Returns the bytes and the seconds. A wait that a GPU has not come to yet counts in the next step."""
        waits, self._waits, self._is_in_a_step, seconds = self._waits, [], False, 0.0
        for watch in waits:
            if watch.has_ended():
                seconds += watch.seconds()
            else:
                self._waits.append(watch)
        return self._bytes, seconds
