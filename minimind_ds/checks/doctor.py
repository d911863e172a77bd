"""Check a machine, and under a launcher its cluster, for what commonly stops a run."""

from __future__ import annotations

import importlib.util
import os
import platform
import re
import shutil
import socket
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import torch

from minimind_ds.checks.estimates import step_time
from minimind_ds.config.kinds import KINDS
from minimind_ds.config.units import show_bytes, show_count, show_rate, show_seconds
from minimind_ds.errors import first_line
from minimind_ds.model.shape import ModelShape
from minimind_ds.model.transformer import Transformer, initial_weights
from minimind_ds.objectives.next_token import NextToken
from minimind_ds.recipe.link import Link, Load
from minimind_ds.runtime import device as devices
from minimind_ds.runtime import link_speed
from minimind_ds.runtime.cards import find_card
from minimind_ds.runtime.cluster import Cluster
from minimind_ds.train.guards.preflight import PathCheck
from minimind_ds.zero import precision

Level = Literal["ok", "warning", "error"]
MIN_SHARED_MEMORY, MIN_DISK = 10**9, 5 * 10**9
USUAL_STEP_TOKENS = {"cuda": 32768, "cpu": 4096}  # the automatic ones for MiniMind's data, and for 10M tokens
TIMED_ROWS = {"cuda": 8, "cpu": 2}
MIN_GAIN_OF_DOUBLING = 1.25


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
        yield Check("device", "error", *problem)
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


def check_cluster(cluster: Cluster, own: list[Check], shape: ModelShape, tokens_per_step: int | None) -> list[Check]:
    """Rank 0's checks, the other ranks' that went worse, and what the link means for such a model and step."""
    first, *others = cluster.gather((socket.gethostname(), own))
    checks, levels = list(first[1]), {check.name: check for check in first[1]}
    for rank, (host, theirs) in enumerate(others, 1):
        for check in theirs:
            ours, name = levels.get(check.name, check), f"{check.name} on rank {rank} ({host})"
            if check.name in ("torch", "deepspeed") and check.found != ours.found:
                checks.append(Check(name, "error", check.found, "install the same versions on every node"))
            elif check.level not in ("ok", ours.level):
                checks.append(Check(name, check.level, check.found, check.fix))
    return [*checks, _link(cluster, shape, tokens_per_step)]


def _step_seconds(shape: ModelShape, tokens: int, device: torch.device) -> float:
    """Returns one device's time, by `plan`'s estimate for a card that it knows, or else by a timing of a few rows."""
    formats, length = devices.native_formats(device), KINDS["text"].max_seq_len
    if device.type == "cuda" and formats and (card := find_card(devices.name(device))):
        options: dict[str, Any] = {"micro_batches": 1, "compiled": True, "checkpointing": False}
        return step_time(shape, card, positions=tokens, context=length / 4, **options).seconds
    model, rows = Transformer(shape, initial_weights(shape, 0)), TIMED_ROWS[device.type]
    check = PathCheck(model, NextToken(), length, "bf16" if "bf16" in formats else "fp32")
    return min(check.seconds(model.to(device), rows) for _ in range(2)) * tokens / (rows * length)


def _link(cluster: Cluster, shape: ModelShape, tokens_per_step: int | None) -> Check:
    """Sets the link's time beside a step's. Another doubling is worth its rent while it gains MIN_GAIN_OF_DOUBLING."""
    tokens, routes = tokens_per_step or USUAL_STEP_TOKENS[cluster.device.type], cluster.routes
    link, nodes = Link(*link_speed.measure(cluster)), len(routes.nodes)
    alone = max(cluster.gather(_step_seconds(shape, tokens, cluster.device)))
    load = Load(shape, None, nodes, alone / cluster.size, 1, cluster.device.type)

    def seconds_on(count: int) -> float:
        there = load.on_nodes(count)
        return there.seconds if count == 1 else there.seconds_for_its_gain(there.best_compression(link), link)

    worth, rows_a_rank = 1, tokens / KINDS["text"].max_seq_len / cluster.size
    while 2 * worth <= nodes * rows_a_rank and seconds_on(worth) >= MIN_GAIN_OF_DOUBLING * seconds_on(2 * worth):
        worth *= 2
    level, unit = load.best_compression(link), "machines" if len(cluster.nodes) > 1 else "ranks"
    gain = seconds_on(1) / seconds_on(nodes)
    found = (
        f"{show_rate(link.bytes_per_second)} on {cluster.size} ranks. A step of {tokens:,} tokens for "
        f"{show_count(shape.parameters)} parameters computes for {show_seconds(load.seconds)}, and with compression "
        f"{level} waits {show_seconds(load.waiting_seconds(level, link))} more. So {nodes} {unit} are {gain:.1f} times "
        f"as fast as one, and {'only one is' if worth == 1 else f'up to {worth} are'} worth renting"
    )
    fix = f"use fewer {unit}, a faster network (NCCL_SOCKET_IFNAME chooses it), or a longer run, whose steps are larger"
    return _check("link", nodes < 2 * worth, found, fix)
