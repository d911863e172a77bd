"""The right to write to a folder in a bucket. It lapses by itself when its holder dies.

A bucket has no locks, and not all can write on a condition. So the holder keeps changing a small file, and others
watch whether it still does. No machine has to trust another's clock.
"""

from __future__ import annotations

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from minimind_ds.buckets import client
from minimind_ds.buckets.address import Address
from minimind_ds.buckets.client import BucketError
from minimind_ds.errors import InputError, RunError
from minimind_ds.interrupts import ended_by_signals

CLAIM = ".writer.json"
LAPSE_VARIABLE, DEFAULT_LAPSE_SECONDS = "MINIMIND_DS_CLAIM_TIMEOUT", 30
RENEWALS_A_LAPSE = 3
BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def lapse_seconds() -> float:
    """Returns how long a claim lasts without being renewed."""
    return float(os.environ.get(LAPSE_VARIABLE, DEFAULT_LAPSE_SECONDS))


class ClaimLost(RunError):
    """Another writer has taken the folder over."""


class Claim:
    """One process's claim on a folder. It holds from `take` until `release`."""

    def __init__(self, folder: Address, on_loss: Callable[[], None] = lambda: None) -> None:
        self.id = uuid.uuid4().hex
        self._folder = folder
        self._on_loss = on_loss
        self._machine = {"host": socket.gethostname(), "boot": BOOT_ID.read_text().strip()}
        self._renewals = 0
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, name="claim", daemon=True)

    def holder(self) -> dict[str, Any]:
        """Returns the latest claim on the folder, which is empty if there has been none."""
        with suppress(ValueError, TypeError):
            return dict(json.loads(client.read(self._folder / CLAIM) or b"{}"))
        return {}

    def await_turn(self, say: Callable[[str], None], is_known_dead: Callable[[str], bool]) -> str | None:
        """Refuses if another writer is alive, and else returns the id of the last one.

        `is_known_dead` is asked about the id of a holder on this very machine, for which a lock may tell.
        """
        holder = self.holder()
        is_ours = self._machine.items() <= holder.items() and is_known_dead(holder["id"])
        if holder and not holder.get("released") and not is_ours:
            host, lapse = holder.get("host"), lapse_seconds()
            say(f"a process on {host} has claimed {self._folder}; waiting up to {lapse:g} s to see whether it is alive")
            deadline = time.monotonic() + lapse
            with ended_by_signals():
                while (now := self.holder()) == holder and time.monotonic() < deadline:
                    time.sleep(lapse / 30)
            if now != holder and now and not now.get("released"):
                raise InputError(
                    f"a process on {now.get('host')} is writing to {self._folder}. Stop it, or choose another --out."
                )
        return holder.get("id")

    def take(self) -> None:
        """Call it after `await_turn`. It also shows, before any work, that the bucket can be written to."""
        client.require_private(self._folder)
        self._write()
        self._renewer.start()

    def require(self) -> None:
        """Raises `ClaimLost` if another writer has come, as may happen when this one was cut off for a while."""
        holder = self.holder()
        if holder.get("id", self.id) != self.id:
            self._on_loss()
            raise ClaimLost(f"a process on {holder.get('host')} has taken over {self._folder}, so this one stops.")

    def release(self, leave_no_trace: bool = False) -> None:
        """Lets the next writer begin at once. If the bucket does not answer, the claim lapses."""
        self._released.set()
        self._renewer.join(lapse_seconds() / RENEWALS_A_LAPSE)
        if self._renewer.is_alive():
            return
        with suppress(BucketError, ClaimLost):
            self.require()
            if leave_no_trace:
                client.delete(self._folder / CLAIM)
            else:
                self._write()

    def _keep_renewing(self) -> None:
        with suppress(ClaimLost):
            while not self._released.wait(lapse_seconds() / RENEWALS_A_LAPSE):
                with suppress(BucketError):
                    self.require()
                    self._write()

    def _write(self) -> None:
        self._renewals += 1
        claim = {"id": self.id, **self._machine, "renewals": self._renewals, "released": self._released.is_set()}
        client.write(self._folder / CLAIM, json.dumps(claim).encode())
