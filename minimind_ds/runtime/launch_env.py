"""What a launcher's environment says of this process, and how to launch a job. Light enough for `--help`."""

from __future__ import annotations

import os
import socket
import sys
from pathlib import Path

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
    """For a job of its own, which finds this package even in a bare checkout."""
    environment = {name: value for name, value in os.environ.items() if name not in RANK_VARIABLES}
    paths = [str(Path(__file__).parents[2]), environment.get("PYTHONPATH")]
    return {**environment, "PYTHONPATH": os.pathsep.join(filter(None, paths)), **extra}
