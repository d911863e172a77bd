"""Notice a dead rank or a cut link, on which a collective would wait for long, and pass stop requests round."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import torch.distributed as dist

from minimind_ds.runtime.signals import StopRequest

BEAT_SECONDS = 0.5
PATIENCE_VARIABLE = "MINIMIND_DS_RANK_TIMEOUT"
DEFAULT_PATIENCE_SECONDS = 120


def patience_seconds() -> float:
    """How long a rank may be silent before it counts as lost."""
    return float(os.environ.get(PATIENCE_VARIABLE, DEFAULT_PATIENCE_SECONDS))


class Heartbeat:
    """Each rank watches the next one, so one death ends them all in turn, if no launcher does so sooner."""

    def __init__(self, store: dist.Store, rank: int, size: int, stop: StopRequest) -> None:
        self._store, self._rank, self._watched, self._stop = store, rank, (rank + 1) % size, stop
        self._patience = patience_seconds()
        self._silence = 0.0
        self._ended = threading.Event()
        self.on_loss: Callable[[str], None] = lambda message: None
        # Two threads, since a call to the store blocks while the link is down.
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._beat, self._watch)]
        for thread in self._threads:
            thread.start()

    def end(self) -> None:
        """Stop beating and watching."""
        self._ended.set()
        self._threads[0].join(2)

    def _beat(self) -> None:
        heard = 0
        while not self._ended.wait(BEAT_SECONDS):
            try:
                self._store.add(f"beat/{self._rank}", 1)
                if (count := self._store.add(f"beat/{self._watched}", 0)) != heard:
                    heard, self._silence = count, 0.0
                if reason := self._stop.reason:
                    self._store.set("stop", reason)
                elif self._store.check(["stop"]):
                    self._stop.request(self._store.get("stop").decode())
            except RuntimeError:
                return  # the silence grows from here

    def _watch(self) -> None:
        while not self._ended.is_set():
            time.sleep(BEAT_SECONDS)
            # Counted in ticks, so that time for which this process was itself suspended is not held against others.
            self._silence += BEAT_SECONDS
            if self._silence > self._patience and not self._ended.is_set():
                message = lost_contact(
                    f"rank {self._rank} heard nothing from rank {self._watched} for {self._patience:.0f} s"
                )
                with suppress(OSError):
                    self.on_loss(message)
                    print(f"error: {message}", file=sys.stderr, flush=True)
                os._exit(1)  # the main thread may be stuck in a collective


def lost_contact(detail: str) -> str:
    """The message for a rank that is gone."""
    return f"a rank died or a link went down ({detail}). The same command resumes from the last checkpoint."
