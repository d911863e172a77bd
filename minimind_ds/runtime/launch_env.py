"""What a launcher's environment says of this process, and how to run a job whose processes end with the call."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

LOOPBACK = "127.0.0.1"
RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "GLOO_SOCKET_IFNAME")
NO_STRAY_MODULES = {"PYTHONSAFEPATH": "1"}  # else a child that Python starts by -m imports from the current folder
MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")


def under_srun() -> bool:
    """Whether Slurm started this process as a task."""
    # The batch script itself, and shells inside a job, have SLURM_PROCID too.
    return "SLURM_STEP_NUM_TASKS" in os.environ and "SLURM_PTY_PORT" not in os.environ


def under_mpi() -> bool:
    """Whether mpirun started this process."""
    return any(name in os.environ for name in MPI_SIZES)


def under_launcher() -> bool:
    """Whether any launcher started this process."""
    return "WORLD_SIZE" in os.environ or under_mpi() or under_srun()


def local_rank() -> int:
    """This process's number on its node; 0 without a launcher."""
    names = ["LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"]
    if under_srun():
        names.append("SLURM_LOCALID")
    return next((int(os.environ[name]) for name in names if name in os.environ), 0)


def free_port() -> int:
    """One that is free on loopback at this moment."""
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def deepspeed_command(ranks: int | None) -> list[str]:
    """The launcher, held to this machine whatever hostfile the cluster has. None is a rank for each visible GPU."""
    no_hostfile = ["--hostfile", os.devnull, "--master_addr", LOOPBACK, "--master_port", str(free_port())]
    count = ["--num_gpus", str(ranks)] if ranks else []
    return [sys.executable, "-m", "deepspeed.launcher.runner", *no_hostfile, *count]


def child_environment(**extra: str) -> dict[str, str]:
    """Returns the environment for a job of its own, which finds this package even in a bare checkout."""
    environment = {name: value for name, value in os.environ.items() if name not in RANK_VARIABLES}
    paths = [str(Path(__file__).parents[2]), environment.get("PYTHONPATH")]
    return {**environment, "PYTHONPATH": os.pathsep.join(filter(None, paths)), **extra}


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
