"""Which rank this process is, as far as its launcher's environment tells. Light enough for `--help`."""

from __future__ import annotations

import os

MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")


def under_srun() -> bool:
    # The batch script itself, and shells inside a job, have SLURM_PROCID too.
    return "SLURM_STEP_NUM_TASKS" in os.environ and "SLURM_PTY_PORT" not in os.environ


def under_mpi() -> bool:
    return any(name in os.environ for name in MPI_SIZES)


def local_rank() -> int:
    names = ["LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"] + ["SLURM_LOCALID"] * under_srun()
    return next((int(os.environ[name]) for name in names if name in os.environ), 0)
