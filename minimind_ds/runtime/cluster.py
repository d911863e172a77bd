"""The ranks of a job, and the few things that they tell each other outside DeepSpeed."""

from __future__ import annotations

import functools
import itertools
import os
import re
import socket
import sys
import textwrap
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from minimind_ds.errors import InputError, MinimindError, RankError, RunError
from minimind_ds.runtime import device as devices
from minimind_ds.runtime import plain_data, rendezvous
from minimind_ds.runtime.heartbeat import Heartbeat, lost_contact, patience_seconds
from minimind_ds.runtime.routes import Routes
from minimind_ds.runtime.signals import StopRequest

Value = TypeVar("Value")
Report = TypeVar("Report", bound=NamedTuple)
LINK_FAILURE_SIGNS = ("gloo", "Connection reset", "Connection closed", "NCCL")
LINK_TRIAL_ELEMENTS = 1 << 20  # NCCL sends small messages another way than gradients
STORE_VALUE_BYTES = 1 << 22  # the store refuses values over 8 MB


@dataclass
class Cluster:
    """The defaults are one rank alone, for which nothing needs setting up."""

    rank: int = 0
    size: int = 1
    local_size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    store: dist.Store | None = None
    heartbeat: Heartbeat | None = None
    host_group: Any = None  # gloo, where the default process group is NCCL
    nodes: list[list[int]] = field(default_factory=lambda: [[0]])  # the ranks of each
    node_group: Any = None  # this node's ranks, if there are several nodes
    # Kept, not made anew: gloo's thread aborts the process if it frees a tensor while Python is exiting.
    _barrier_token: torch.Tensor = field(default_factory=lambda: torch.zeros(1))
    _last_keys: list[str] = field(default_factory=list)
    _rounds: Iterator[int] = field(default_factory=itertools.count)

    @property
    def is_leader(self) -> bool:
        """Rank 0 has the screen and the run folder."""
        return self.rank == 0

    @functools.cached_property
    def routes(self) -> Routes:
        return Routes.of(self.rank, self.nodes)

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value. It polls the store, so it can wait for hours, where a collective would time out."""
        if self.store is None or self.size == 1:
            return [value]
        store, prefix, data = self.store, f"gather/{next(self._rounds)}", plain_data.encode(value)
        starts = range(0, len(data), STORE_VALUE_BYTES)
        for part, start in enumerate(starts):
            store.set(f"{prefix}/{self.rank}/{part}", data[start : start + STORE_VALUE_BYTES])  # type: ignore[arg-type]
        store.set(f"{prefix}/{self.rank}", str(len(starts)))
        keys = [f"{prefix}/{rank}" for rank in range(self.size)]
        pause = 0.001
        while not store.check(keys):
            time.sleep(pause)
            pause = min(0.1, pause * 1.5)
        # Every rank has come to this round, so all have read the one before.
        for key in self._last_keys:
            store.delete_key(key)
        self._last_keys = [keys[self.rank], *(f"{keys[self.rank]}/{part}" for part in range(len(starts)))]
        return [
            plain_data.decode(b"".join(store.get(f"{key}/{part}") for part in range(int(store.get(key)))))
            for key in keys
        ]

    def run_on_all(self, work: Callable[[], Value]) -> Value:
        """Do `work` on every rank. If it fails on any, all raise the same error."""
        result: Any = None
        failure = None
        try:
            result = work()
        except MinimindError as error:
            failure = error
        self._raise_first(failure)
        return result

    def _raise_first(self, own_failure: MinimindError | None) -> None:
        for rank, failure in enumerate(self.gather(own_failure)):
            if failure:
                kind = RunError if isinstance(failure, RankError) else type(failure)
                raise kind(f"on rank {rank}: {failure}" if rank else str(failure))

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Does what `run_on_all` does, for a short block in each step. It costs one small collective unless a rank
        fails.
        """
        failure = None
        try:
            yield
        except MinimindError as error:
            failure = error
        failures = torch.tensor([int(failure is not None)])
        if self.size > 1:
            dist.all_reduce(failures, group=self.host_group)
        if failures:
            self._raise_first(failure)

    def run_on_leader(self, work: Callable[[], Value]) -> Value:
        """Do `work` on rank 0. Every rank gets its result, or its error."""
        result: Any = self.run_on_all(lambda: work() if self.is_leader else None)
        return self.gather(result)[0]

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Overwrite a tensor on the host with rank 0's."""
        if self.size > 1:
            dist.broadcast(tensor, 0, group=self.host_group)

    def require_same(self, facts: dict[str, Any]) -> None:
        """Refuse to go on unless all ranks have the same `facts`."""
        first, *others = self.gather(facts)
        for rank, theirs in enumerate(others, 1):
            if differing := [f"{key} ({first[key]} and {theirs[key]})" for key in first if first[key] != theirs[key]]:
                raise InputError(
                    f"ranks 0 and {rank} differ in {', '.join(differing)}. Give every node the same files and flags."
                )

    def exchange(self, report: Report, sums: dict[str, float]) -> tuple[list[Report], dict[str, float]]:
        """Every rank's `report`, a named tuple of numbers and flags; and `sums`, added up over the ranks.

        It is quick enough for each step, and never touches the device.
        """
        table = torch.tensor([[*report, *sums.values()]] * self.size, dtype=torch.float64)
        if self.size > 1:  # one trip over the network, where an all-reduce would take two for each rank
            dist.all_to_all_single(table, table.clone(), group=self.host_group)
        # All of it travelled as floats, so each field gets its type back.
        reports = [
            report._make(type(own)(value) for own, value in zip(report, row, strict=True))
            for row in table[:, : len(report)].tolist()
        ]
        return reports, dict(zip(sums, table[:, len(report) :].sum(0).tolist(), strict=True))

    def barrier(self) -> None:
        """Wait until every rank has come this far."""
        if self.size > 1:
            dist.all_reduce(self._barrier_token, group=self.host_group)


@contextmanager
def _deadline_for_the_links(rank: int) -> Iterator[None]:
    """Over a broken peer-to-peer link NCCL waits without a word. All ranks have met by now, so none is late."""
    seconds = patience_seconds()

    def give_up() -> None:
        print(
            f"error: rank {rank} could not add up a few numbers with the other GPUs in {seconds:.0f} s. On one machine "
            "that is usually a broken peer-to-peer link, as between RTX 4090s or with ACS or the IOMMU on: set "
            "NCCL_P2P_DISABLE=1. Between machines, set NCCL_SOCKET_IFNAME.",
            file=sys.stderr,
            flush=True,
        )
        os._exit(1)  # the main thread is stuck inside NCCL

    timer = threading.Timer(seconds, give_up)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _calm_gloos_threads() -> None:
    """Keep gloo's socket threads from taking a core from the thread that woke them.

    That one may hold a lock, on which they would spin for their whole time slice: some milliseconds a message.
    """
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # the thread has ended, or a sandbox does not allow it
            if (thread / "comm").read_text().startswith("gloo_tcp"):
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))


def _nodes_of(hosts: list[tuple[str, bool]]) -> list[list[int]]:
    """From each rank's host name, and whether it is the first of its node."""
    nodes: list[list[int]] = []
    latest: dict[str, list[int]] = {}
    for rank, (name, is_first) in enumerate(hosts):
        if is_first or name not in latest:
            latest[name] = []
            nodes.append(latest[name])
        latest[name].append(rank)
    return nodes


@functools.cache
def _connect() -> Cluster:
    """Once a process: several runs may follow each other in it."""
    rendezvous.discover()
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = rendezvous.for_this_attempt(rendezvous.open_store(), rank, size)
    cluster = Cluster(rank, size, store=dist.PrefixStore("minimind-ds", store))
    # The first rank of each node is local rank 0, also where containers on one machine share its name.
    hosts = cluster.gather((socket.gethostname(), os.environ["LOCAL_RANK"] == "0"))
    cluster.local_size = sum(name == hosts[rank][0] for name, _ in hosts)
    cluster.nodes = _nodes_of(hosts)
    cluster.device = cluster.run_on_all(lambda: devices.pick(int(os.environ["LOCAL_RANK"])))
    os.environ.setdefault("DS_ACCELERATOR", cluster.device.type)
    devices.tune_host(cluster.device, cluster.local_size)
    rendezvous.choose_interface(on_one_host=sum(first for _, first in hosts) == 1)
    on_gpu = cluster.device.type == "cuda"
    if on_gpu and rank == 0 and (warning := rendezvous.gpu_binding_warning(cluster.local_size)):
        print(f"warning: {warning}", file=sys.stderr, flush=True)
    with _deadline_for_the_links(rank) if on_gpu and size > 1 else nullcontext():
        if not dist.is_initialized():
            dist.init_process_group(
                "nccl" if on_gpu else "gloo",
                store=dist.PrefixStore("group", store),
                rank=rank,
                world_size=size,
                timeout=rendezvous.COLLECTIVE_TIMEOUT,
                device_id=cluster.device if on_gpu else None,
            )
        if on_gpu and size > 1:
            dist.all_reduce(torch.ones(LINK_TRIAL_ELEMENTS, device=cluster.device))
            torch.cuda.synchronize(cluster.device)
    if on_gpu and size > 1:
        cluster.host_group = dist.new_group(backend="gloo", timeout=rendezvous.COLLECTIVE_TIMEOUT)
    # A group of its own, so that its quick transfers do not queue behind those over the network.
    for node in (node for node in cluster.routes.nodes if len(node) > 1):
        group = dist.new_group(node, timeout=rendezvous.COLLECTIVE_TIMEOUT)
        cluster.node_group = group if rank in node else cluster.node_group
    _calm_gloos_threads()
    return cluster


def link_failure(error: BaseException, rank: int) -> str | None:
    """Our own words for an error of torch's networking. None for any other."""
    text = str(error).strip()
    is_of_a_link = isinstance(error, dist.DistError) or any(sign in text for sign in LINK_FAILURE_SIGNS)
    if not isinstance(error, RuntimeError) or not is_of_a_link:
        return None
    # NCCL names the cause in its last line. Gloo does in its first sentence, after the place in its source.
    cause = text.splitlines()[-1] if "NCCL" in text else re.sub(r"^\[.*?] ", "", text).split(". ")[0]
    message = lost_contact(f"rank {rank}: {textwrap.shorten(cause, 200)}")
    return f"{message} NCCL needs more of /dev/shm: docker run --shm-size 2g" if "/dev/shm" in text else message


@contextmanager
def _explaining_links() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if message := link_failure(error, int(os.environ.get("RANK", 0))):
            raise RankError(message) from None
        raise


_visits = itertools.count()


@contextmanager
def join(stop: StopRequest) -> Iterator[Cluster]:
    """Meet the other ranks, watch over them during the block, and leave together."""
    with _explaining_links():
        cluster = _connect()
    if cluster.size > 1 and cluster.store is not None:
        own_connection = cluster.store.clone()  # type: ignore[attr-defined]
        beats = dist.PrefixStore(f"heartbeat/{next(_visits)}", own_connection)
        cluster.heartbeat = Heartbeat(beats, cluster.rank, cluster.size, stop)
    try:
        with _explaining_links():
            yield cluster
    except MinimindError as error:
        if error.on_every_rank:
            _leave(cluster)
        raise
    else:
        _leave(cluster)
    finally:
        if cluster.heartbeat:
            cluster.heartbeat.end()


def _leave(cluster: Cluster) -> None:
    """Rank 0 hosts the store, and launchers kill all ranks when one fails, so none leaves before the others."""
    cluster.barrier()
    if cluster.heartbeat:
        cluster.heartbeat.end()
    cluster.barrier()


def disconnect() -> bool:
    """Call it before the process ends. Returns whether there were other ranks."""
    size = dist.get_world_size() if dist.is_initialized() else 0
    if size:
        dist.destroy_process_group()
    if (mpi := sys.modules.get("mpi4py.MPI")) and mpi.Is_initialized() and not mpi.Is_finalized():
        mpi.Finalize()  # else mpirun takes the exit for a crash
    return size > 1
