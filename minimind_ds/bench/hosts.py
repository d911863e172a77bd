"""Two hosts on this machine: network namespaces that are joined by a link whose speed can be set. It needs root."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from minimind_ds.errors import InputError
from minimind_ds.runtime.launch_env import free_port

ADDRESSES = ("10.77.0.1", "10.77.0.2")  # they exist only inside the namespaces
DEVICE = "eth0"


def _run(words: str) -> str:
    program, *arguments = words.split()
    found = shutil.which(program, path=f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin")
    done = subprocess.run([found, *arguments], capture_output=True, text=True) if found else None
    if done is None or done.returncode:
        cause = done.stderr.strip() if done else f"there is no {program}"
        raise InputError(f"making two hosts needs root, and iproute2's ip and tc ({cause})")
    return done.stdout


@dataclass(frozen=True)
class Hosts:
    """Each has one core of this machine."""

    names: Sequence[str]

    def limit(self, bytes_per_second: float | None) -> None:
        """Set the link's speed in each direction. None is no limit."""
        rule = f"tbf rate {8 * bytes_per_second:.0f}bit burst 64k latency 400ms" if bytes_per_second else "noqueue"
        for name in self.names:
            _run(f"tc -n {name} qdisc replace dev {DEVICE} root {rule}")

    def sent_bytes(self) -> int:
        """All that the first host has put on the link."""
        return int(_run(f"ip netns exec {self.names[0]} cat /sys/class/net/{DEVICE}/statistics/tx_bytes"))

    def job(self, command: Sequence[str], hosts: int = 2, ranks_each: int = 1) -> list[str]:
        """The command that runs `command` as every rank of the first `hosts`, and fails if any of them does."""
        cores, port, script = sorted(os.sched_getaffinity(0)), free_port(), ""
        for rank in range(hosts * ranks_each):
            host, local_rank = divmod(rank, ranks_each)
            variables = {"RANK": rank, "LOCAL_RANK": local_rank, "WORLD_SIZE": hosts * ranks_each, "OMP_NUM_THREADS": 1}
            variables |= {"LOCAL_WORLD_SIZE": ranks_each, "MASTER_PORT": port}
            words = ["ip", "netns", "exec", self.names[host], "taskset", "-c", str(cores[host % len(cores)]), "env"]
            words += [f"{name}={value}" for name, value in variables.items()]
            script += shlex.join([*words, f"MASTER_ADDR={ADDRESSES[0]}", f"GLOO_SOCKET_IFNAME={DEVICE}", *command])
            script += " & ranks+=($!)\n"
        ending = "for rank in ${ranks[@]}; do wait $rank || status=$?; done; exit ${status:-0}"
        return ["bash", "-c", f"PATH=$PATH:/usr/sbin:/sbin\n{script}{ending}"]


@contextmanager
def two_hosts() -> Iterator[Hosts]:
    """They are removed at the end of the block."""
    first, second = names = [f"minimind-ds-{os.getpid()}-{number}" for number in range(2)]
    with ExitStack() as cleanup:
        for name in names:
            _run(f"ip netns add {name}")
            cleanup.callback(_run, f"ip netns delete {name}")
        _run(f"ip link add {DEVICE} netns {first} type veth peer {DEVICE} netns {second}")
        for name, address in zip(names, ADDRESSES, strict=True):
            for words in (f"address add {address}/24 dev {DEVICE}", f"link set {DEVICE} up", "link set lo up"):
                _run(f"ip -n {name} {words}")
        yield Hosts(names)
