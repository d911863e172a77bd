"""Check a machine, and under a launcher its cluster, for what commonly stops a run."""

from __future__ import annotations

import importlib.util
import os
import platform
import re
import shutil
import socket
import sysconfig
import time
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

import torch
import torch.distributed as dist

from minimind_ds.config.units import show_bytes
from minimind_ds.errors import first_line
from minimind_ds.model.presets import DEFAULT_PRESET, PRESETS
from minimind_ds.runtime import device as devices
from minimind_ds.runtime.cluster import Cluster
from minimind_ds.zero import precision

Level = Literal["ok", "warning", "error"]
MIN_SHARED_MEMORY, MIN_DISK = 10**9, 5 * 10**9
TIMED_REDUCTIONS = 3


@dataclass(frozen=True)
class Check:
    """One line of the result."""

    name: str
    level: Level
    found: str
    fix: str = ""


def _check(name: str, good: bool, found: str, fix: str, level: Level = "warning") -> Check:
    return Check(name, "ok", found) if good else Check(name, level, found, fix)


def _version(package: str) -> tuple[str, tuple[int, ...]]:
    try:
        text = metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed", ()
    return text, tuple(map(int, re.findall(r"\d+", text)[:3]))


def check_machine(folders: dict[str, Path], local_rank: int = 0) -> list[Check]:
    """`folders` are those that a run will write to, by their flags."""
    (torch_text, torch_version), (deepspeed_text, deepspeed_version) = _version("torch"), _version("deepspeed")
    tokenizers_text, tokenizers_version = _version("tokenizers")
    is_tested = (0, 20, 3) <= deepspeed_version < (0, 21)
    return [
        Check("python", "ok", platform.python_version()),
        _check("torch", torch_version >= (2, 11), torch_text, "pip install 'torch>=2.11'", "error"),
        _check("deepspeed", is_tested, deepspeed_text, "pip install deepspeed==0.20.3", "error"),
        _check(
            "tokenizers",
            (0, 22) <= tokenizers_version < (1,),
            tokenizers_text,
            "pip install 'tokenizers>=0.22,<1'",
            "error",
        ),
        *_devices(local_rank),
        _compiler(),
        *_space(folders),
        _mpi(),
    ]


def _devices(local_rank: int) -> Iterator[Check]:
    if problem := devices.unusable_gpu():
        found, _, fix = problem.partition(": ")
        yield Check("device", "error", found, fix)
        return
    device = devices.pick(local_rank)
    has_gpu = device.type == "cuda"
    count = f"{torch.cuda.device_count()} x " if has_gpu else "no GPU; "
    found = f"{count}{devices.name(device)}, {show_bytes(devices.total_memory(device, 1))}"
    yield _check("device", has_gpu, found, "a CPU suits the demo and checks; in Docker, pass --gpus all")
    best, _ = precision.choose("auto", None, devices.native_formats(device), can_emulate=False)
    yield Check("bf16", "ok", "in hardware" if best == "bf16" else f"not in hardware; runs use {best}")
    if has_gpu:
        yield _triton(device)


def _triton(device: torch.device) -> Check:
    """Triton builds a small C module and runs ptxas, and either can fail where g++ is present."""
    try:
        torch.compile(lambda x: (x + 1).sin(), fullgraph=True)(torch.zeros(8, device=device))
        torch.cuda.synchronize(device)
    except Exception as error:  # the compiler stack raises many kinds
        fix = "apt-get install gcc python3-dev; until Triton works, runs are not compiled, and slower"
        return Check("triton", "warning", f"cannot compile a kernel ({first_line(error)})", fix)
    return Check("triton", "ok", f"compiled and ran a kernel on GPU {device.index}")


def _compiler() -> Check:
    compiler = shutil.which(os.environ.get("CXX", "g++"))
    has_headers = (Path(sysconfig.get_path("include")) / "Python.h").is_file()
    found = (compiler or "no C++ compiler") + ("" if has_headers else ", no Python.h")
    fix = "apt-get install g++ python3-dev; without them runs are not compiled, and slower"
    return _check("compiler", bool(compiler) and has_headers, found, fix)


def _space(folders: dict[str, Path]) -> Iterator[Check]:
    if Path("/dev/shm").is_dir():
        size = shutil.disk_usage("/dev/shm").total
        fix = "NCCL needs more between GPUs: docker run --shm-size 2g"
        yield _check("/dev/shm", size >= MIN_SHARED_MEMORY, show_bytes(size), fix)
    for flag, folder in folders.items():
        existing = next(path for path in (folder.resolve(), *folder.resolve().parents) if path.exists())
        if not os.access(existing, os.W_OK):
            yield Check(f"disk ({flag})", "error", f"{existing} is not writable", f"choose another {flag}")
            continue
        free = shutil.disk_usage(existing).free
        fix = f"make room, or choose another {flag}"
        yield _check(f"disk ({flag})", free >= MIN_DISK, f"{show_bytes(free)} free in {existing}", fix)


def _mpi() -> Check:
    launcher = shutil.which("mpirun")
    if not launcher:
        return Check("mpi", "ok", "no mpirun; only --launcher openmpi needs it (apt-get install openmpi-bin)")
    has_binding = importlib.util.find_spec("mpi4py") is not None
    return _check("mpi", has_binding, launcher + ("" if has_binding else ", no mpi4py"), "pip install mpi4py")


def check_cluster(cluster: Cluster, own: list[Check]) -> list[Check]:
    """Rank 0's checks, the other ranks' that went worse, and the time of one gradient reduction."""
    first, *others = cluster.gather((socket.gethostname(), own))
    checks, levels = list(first[1]), {check.name: check for check in first[1]}
    for rank, (host, theirs) in enumerate(others, 1):
        for check in theirs:
            ours, name = levels.get(check.name, check), f"{check.name} on rank {rank} ({host})"
            if check.name in ("torch", "deepspeed") and check.found != ours.found:
                checks.append(Check(name, "error", check.found, "install the same versions on every node"))
            elif check.level not in ("ok", ours.level):
                checks.append(Check(name, check.level, check.found, check.fix))
    gradient = torch.zeros(PRESETS[DEFAULT_PRESET].parameters, device=cluster.device)
    seconds = []
    for _ in range(1 + TIMED_REDUCTIONS):  # the first one opens the connections
        cluster.barrier()
        started = time.perf_counter()
        dist.all_reduce(gradient)
        gradient[0].item()
        seconds.append(time.perf_counter() - started)
    best = min(seconds[1:])
    found = f"{best * 1000:.0f} ms for the 26m model's gradient ({show_bytes(gradient.nbytes)}) on {cluster.size} ranks"
    fix = "every step pays this: check NCCL_SOCKET_IFNAME, or raise --accumulation-steps"
    return [*checks, _check("all-reduce", best < 0.5, found, fix)]
