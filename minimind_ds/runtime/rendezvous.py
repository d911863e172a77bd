"""Find the other ranks, whichever launcher started this one, and set the variables that DeepSpeed reads."""

from __future__ import annotations

import os
import socket
import sys
import threading
import time
import uuid
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from minimind_ds.errors import InputError
from minimind_ds.interrupts import ended_by_signals
from minimind_ds.runtime import launch_env
from minimind_ds.runtime.launch_env import LOOPBACK, free_port

COLLECTIVE_TIMEOUT = timedelta(minutes=30)
REMINDER_SECONDS = 30


def discover() -> None:
    """Afterwards RANK, LOCAL_RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT are all set."""
    environment = os.environ
    if "RANK" in environment and "WORLD_SIZE" in environment:
        environment.setdefault("LOCAL_RANK", str(launch_env.local_rank()))
    elif launch_env.under_srun() and not launch_env.under_mpi():
        _from_slurm()
    elif launch_env.under_mpi():
        _from_mpi()
    else:
        environment.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    if environment["WORLD_SIZE"] == "1":
        environment.setdefault("MASTER_ADDR", LOOPBACK)
        environment.setdefault("MASTER_PORT", "0")  # a lone rank opens no port
    if "MASTER_ADDR" not in environment:
        raise InputError("several ranks were started, but MASTER_ADDR is not set. Set it to the first node's address.")
    environment.setdefault("MASTER_PORT", "29500")


def _from_slurm() -> None:
    # With --gpus-per-task each rank sees only the one GPU that the scheduler chose for it.
    local_rank = "0" if torch.cuda.device_count() == 1 else os.environ["SLURM_LOCALID"]
    os.environ.update(
        RANK=os.environ["SLURM_PROCID"], WORLD_SIZE=os.environ["SLURM_STEP_NUM_TASKS"], LOCAL_RANK=local_rank
    )
    if os.environ.get("SLURM_STEP_NUM_NODES") == "1":
        os.environ["MASTER_ADDR"] = LOOPBACK


def gpu_binding_warning(local_ranks: int) -> str | None:
    """For ranks that Slurm has confined to one GPU each."""
    if local_ranks == 1 or not launch_env.under_srun() or torch.cuda.device_count() != 1:
        return None
    return (
        "Slurm shows each rank only its own GPU, as --gpus-per-task does. Where cgroups enforce that, NCCL cannot "
        "reach the node's other GPUs, and fails. Ask for them with --gpus-per-node instead."
    )


def _from_mpi() -> None:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(
            f"started under MPI, but mpi4py cannot load it ({cause}). With srun, pass --mpi=none."
        ) from None
    world = MPI.COMM_WORLD
    node = world.Split_type(MPI.COMM_TYPE_SHARED)
    master = None
    if world.rank == 0:
        address = LOOPBACK if node.size == world.size else os.environ.get("MASTER_ADDR") or _own_address()
        master = address, os.environ.get("MASTER_PORT", str(free_port()))
    address, port = world.bcast(master)
    os.environ.update(RANK=str(world.rank), WORLD_SIZE=str(world.size), LOCAL_RANK=str(node.rank))
    os.environ.update(MASTER_ADDR=address, MASTER_PORT=port)
    node.Free()


def _interfaces() -> dict[str, str]:
    return {
        address.address: name
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if address.family == socket.AF_INET
    }


def _own_address() -> str:
    named = os.environ.get("GLOO_SOCKET_IFNAME") or os.environ.get("NCCL_SOCKET_IFNAME", "")
    outward = [(name, address) for address, name in _interfaces().items() if not address.startswith("127.")]
    preferred = [address for name, address in outward if name.startswith(tuple(named.split(",")))]
    return next(iter(preferred + [address for _, address in outward]), LOOPBACK)


def choose_interface(on_one_host: bool) -> None:
    """Use the route to the master. Gloo would go by the host name, and NCCL may take a bridge or a VPN."""
    own = LOOPBACK
    if not on_one_host:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            if probe.connect_ex((os.environ["MASTER_ADDR"], 9)) == 0:  # sends nothing
                own = probe.getsockname()[0]
        if own.startswith("127."):
            own = _own_address()
    if name := _interfaces().get(own):
        chosen = os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
        # To NCCL a bare name is a prefix, which eth1 shares with eth10.
        os.environ.setdefault("NCCL_SOCKET_IFNAME", name if on_one_host else f"={chosen}")


def _is_on_one_machine() -> bool:
    """By the launcher's count of this node's ranks or, if it gives none, by the master's address."""
    if local_ranks := os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE"):
        return local_ranks == os.environ["WORLD_SIZE"]
    return os.environ["MASTER_ADDR"] in (LOOPBACK, "localhost")


def _store_on_loopback() -> dist.Store:
    """torch would listen on every interface, whatever the master's address, unless it is handed a socket."""
    port, is_master = int(os.environ["MASTER_PORT"]), os.environ["RANK"] == "0"
    listening = socket.create_server((LOOPBACK, port), backlog=socket.SOMAXCONN).detach() if is_master else None
    ranks = int(os.environ["WORLD_SIZE"])
    return dist.TCPStore(LOOPBACK, port, ranks, is_master, COLLECTIVE_TIMEOUT, master_listen_fd=listening)


def open_store() -> dist.Store:
    """The key-value store that all ranks share. Waits until they have all come."""
    if os.environ["WORLD_SIZE"] == "1":
        return dist.HashStore()
    where = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    waiting = f"rank {os.environ['RANK']} is still waiting for all {os.environ['WORLD_SIZE']} ranks to meet at {where}"
    reminder = threading.Timer(REMINDER_SECONDS, lambda: print(waiting, file=sys.stderr, flush=True))
    reminder.start()
    try:
        with ended_by_signals():
            if _is_on_one_machine() and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
                return _store_on_loopback()
            return next(dist.rendezvous("env://", timeout=COLLECTIVE_TIMEOUT))[0]  # under torchrun, its own store
    except (dist.DistError, OSError) as error:
        raise InputError(
            f"the ranks could not meet at {where} ({str(error).splitlines()[0]}). "
            "Check the address, or choose a free --master_port."
        ) from None
    finally:
        reminder.cancel()


def for_this_attempt(store: dist.Store, rank: int, size: int) -> dist.Store:
    """A part of the store that no earlier start of the job has used.

    torchrun keeps its store when it restarts the ranks, with all that they left in it, and each node has a count of
    restarts of its own. So every rank makes up a name, and rank 0 answers each with its own until all have heard it.
    """
    own = uuid.uuid4().hex
    with ended_by_signals():
        if rank:
            store.set(f"hello/{rank}", own)
            attempt = store.get(f"answer/{own}").decode()
            store.set(f"{attempt}/heard/{rank}", "")
            return dist.PrefixStore(attempt, store)
        for other in range(1, size):
            while not store.check([f"{own}/heard/{other}"]):
                store.set(f"answer/{store.get(f'hello/{other}').decode()}", own)
                time.sleep(0.002)
    return dist.PrefixStore(own, store)
