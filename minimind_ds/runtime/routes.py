"""Which rank sends what to which, so that all that crosses the network crosses it once for each node.

Each value has an owner: the rank whose optimizer updates it. In every node, one rank is that owner's relay. A gradient
is summed on the relay, and goes on to the owner. An update goes from the owner to the relays, which hand it round.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor


class Transfer(NamedTuple):
    """Rows that are on their way."""

    works: list[Any]
    received: Tensor
    sent_bytes: int  # to other ranks

    def wait(self) -> Tensor:
        """Returns the rows that have come, in the order of their senders."""
        for work in self.works:
            work.wait()
        return self.received


def transfer(rows: Tensor, to: Mapping[int, int], coming: Mapping[int, int], group: Any = None) -> Transfer:
    """Start to send each rank its count of `rows`, which lie in the order of the ranks, and to receive theirs.

    These are plain messages: gloo's reduce-scatter sends as much as an all-reduce, and none can add up rounded values.
    """

    def by_rank(whole: Tensor, counts: Mapping[int, int]) -> dict[int, Tensor]:
        ranks = sorted(rank for rank in counts if counts[rank])
        return dict(zip(ranks, whole.split([counts[rank] for rank in ranks]), strict=True)) if ranks else {}

    received = rows.new_empty(sum(coming.values()), *rows.shape[1:])
    outgoing, incoming, own = by_rank(rows, to), by_rank(received, coming), dist.get_rank()
    if own in outgoing:
        incoming.pop(own).copy_(outgoing.pop(own))
    # Gloo sends only when it is asked to. If our request came after our rows, it would queue behind them, and the link
    # would carry one direction at a time.
    messages = [dist.P2POp(dist.irecv, part, rank, group) for rank, part in incoming.items()]
    messages += [dist.P2POp(dist.isend, part, rank, group) for rank, part in outgoing.items()]
    works = dist.batch_isend_irecv(messages) if messages else []
    return Transfer(works, received, sum(part.nbytes for part in outgoing.values()))


@dataclass(frozen=True)
class Routes:
    """The routes as one rank sees them."""

    rank: int
    nodes: list[list[int]]  # the ranks of each

    @classmethod
    def of(cls, rank: int, nodes: list[list[int]]) -> Routes:
        """In a job on one machine, the link between its GPUs is the slowest. So there each counts as a node."""
        return cls(rank, nodes if len(nodes) > 1 else [[one] for one in nodes[0]])

    @cached_property
    def mates(self) -> list[int]:
        """The ranks of this node, with this one."""
        return next(node for node in self.nodes if self.rank in node)

    @cached_property
    def _places(self) -> dict[int, int]:
        return {rank: place for node in self.nodes for place, rank in enumerate(node)}

    def _relay(self, node: list[int], owner: int) -> int:
        return node[self._places[owner] % len(node)]

    @cached_property
    def relays(self) -> list[int]:
        """This rank's relay in each other node."""
        return sorted(self._relay(node, self.rank) for node in self.nodes if self.rank not in node)

    @cached_property
    def served(self) -> dict[int, list[int]]:
        """Maps each rank of this node to the owners in other nodes whose relay it is, and last to itself."""
        far = sorted(self._places.keys() - set(self.mates))
        return {mate: [*(one for one in far if self._relay(self.mates, one) == mate), mate] for mate in self.mates}

    @cached_property
    def node_by_node(self) -> list[int]:
        """Returns all ranks, with one from each node in turn."""
        return sorted(self._places, key=lambda rank: (self._places[rank], rank))
