"""The machines that a plan is for, and what their links add to a step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from minimind_ds.config.compression import LEVELS
from minimind_ds.config.precision import has_fp32_weights
from minimind_ds.errors import InputError
from minimind_ds.recipe.link import Link, Load
from minimind_ds.runs.resolve import Job
from minimind_ds.runtime.cards import CARDS, Card, find_card

ASSUMED_NETWORK = 10e9 / 8  # bytes a second
PAYLOAD_SHARE = 0.95  # of Ethernet's rate; the rest is headers
LATENCY = 5e-5  # within a data centre


@dataclass(frozen=True)
class Machines:
    """These are the machines that the flags of `plan` describe."""

    ranks: int | None = None  # on all nodes
    nodes: int = 1
    card_name: str | None = None
    link: float | None = None  # bytes a second: between nodes or, in one node, between its GPUs
    step_seconds: float | None = None  # measured, on one device

    @property
    def card(self) -> Card | None:
        card = find_card(self.card_name) if self.card_name else None
        if self.card_name and not card:
            raise InputError(
                f"there is no speed or memory figure for --card {self.card_name}; choose among {', '.join(CARDS)}"
            )
        return card

    def communication(self, job: Job, seconds: float | None, device_type: str) -> dict[str, Any]:
        """Estimates the traffic for a rank that computes for that many seconds a step.

        Without them, `auto` cannot choose.
        """
        ranks, peers = job.size.ranks, Link((self.card or CARDS["3090"]).peer_bytes_per_second)
        nodes = self.nodes if self.nodes > 1 else ranks
        rate = self.link or (ASSUMED_NETWORK if self.nodes > 1 else peers.bytes_per_second)
        link = Link(rate * PAYLOAD_SHARE, LATENCY) if self.nodes > 1 else Link(rate)
        shape, passes = job.memory_estimate.shape, job.size.accumulation_steps
        load = Load(shape, job.method.lora, nodes, seconds or 0.0, passes, device_type, ranks // nodes, peers)
        level = job.compression.level if job.compression else load.best_compression(link) if seconds else "none"
        sent = load.sent_bytes(level) if level else _sent_by_deepspeed(job)
        on_link = sent / link.bytes_per_second
        return {
            "nodes": self.nodes,
            "link_bytes_per_second": rate,
            "compression": level or "none",
            "sent_bytes": round(sent),
            "link_seconds": on_link,
            "waiting_seconds": load.waiting_seconds(level, link) if level else on_link,
            "more_tokens": LEVELS[level or "none"].more_tokens,
        }


def _sent_by_deepspeed(job: Job) -> float:
    """Its collectives are rings, so a node sends as much as one rank does."""
    memory_estimate, passes = job.memory_estimate, job.size.accumulation_steps
    reductions = 1 if has_fp32_weights(memory_estimate.precision) else passes
    if memory_estimate.zero_stage == 3:  # it gathers the weights for each forward and each backward pass
        whole = reductions * memory_estimate.gradient_bytes + 2 * passes * memory_estimate.weight_bytes
    else:
        whole = (2 * reductions + 1) * memory_estimate.gradient_bytes
    return whole * (1 - 1 / memory_estimate.ranks)
