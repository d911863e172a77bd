"""Time the link between a job's nodes, on the routes that training takes."""

from __future__ import annotations

import time

import torch

from minimind_ds.runtime.cluster import Cluster
from minimind_ds.runtime.routes import transfer

FIRST_BYTES, MOST_BYTES = 1 << 17, 1 << 25  # that a rank sends in one trial
ENOUGH_SECONDS = 0.1
TRIALS = 3
TRIPS = 2  # gloo asks before it sends


def measure(cluster: Cluster) -> tuple[float, float]:
    """The bytes a second that a node sends, and the latency. Every rank must call, and gets the same result.

    The rate comes from the difference between two sizes, since a link may let a short burst through at once.
    """
    routes = cluster.routes
    served = routes.served[cluster.rank][:-1]

    def seconds_for(count: int) -> float:
        each = max(1, count // len(routes.relays))
        rows, seconds = torch.zeros(each * len(routes.relays), dtype=torch.uint8, device=cluster.device), []
        cluster.barrier()
        for _ in range(TRIALS):
            began = time.perf_counter()
            # Reading a value waits for a GPU.
            transfer(rows, dict.fromkeys(routes.relays, each), dict.fromkeys(served, each)).wait()[:1].cpu()
            seconds.append(time.perf_counter() - began)
        return max(cluster.gather(min(seconds)))

    seconds_for(0)  # it opens the connections
    empty = seconds_for(0)
    count, smaller, larger = FIRST_BYTES, empty, seconds_for(FIRST_BYTES)
    while count == FIRST_BYTES or (count < MOST_BYTES and larger - empty < ENOUGH_SECONDS):
        count *= 4
        smaller, larger = larger, seconds_for(count)
    ranks_a_node = cluster.size / len(routes.nodes)
    return ranks_a_node * 0.75 * count / max(larger - smaller, 1e-6), empty / TRIPS
