"""How long a step waits for its link, and which compression reaches a loss soonest."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from minimind_ds.config.compression import LEVELS, Compression, bits_within_a_node, buckets_for, bytes_a_value
from minimind_ds.config.lora import Lora
from minimind_ds.model.shape import ModelShape

MIN_GAIN = 0.05  # the share of a step that rounding must save. A fast link stays exact
FORWARD_SHARE = 1 / 3  # of a pass
# One-way trips that a step waits for. Gloo asks before it sends, for the gradient, the ranks' reports and the update.
TRIPS_A_STEP = 6
# By the device: the seconds that rounding takes for each parameter, and for each bucket. The first are measured on a
# Zen 5 core; for a card they follow from 20 passes over its memory, and 100 kernel launches.
ROUNDING_SECONDS = {"cpu": (4e-9, 8e-4), "cuda": (1e-10, 1e-3)}


class Link(NamedTuple):
    """What a node can send while it receives as much, and how long a byte is on its way."""

    bytes_per_second: float
    latency: float = 0.0


@dataclass(frozen=True)
class Load:
    """A step, as far as the link goes by it. On one machine, each GPU counts as a node."""

    shape: ModelShape
    lora: Lora | None
    nodes: int
    seconds: float  # that a rank computes
    micro_batches: int
    device_type: str
    ranks_a_node: int = 1
    link_within_node: Link | None = None  # None if its time may be left out

    @property
    def parameters(self) -> int:
        """Those that are trained."""
        return self.shape.adapter_parameters(self.lora) if self.lora else self.shape.parameters

    @property
    def _in_layers(self) -> int:
        return self.parameters if self.lora else self.shape.layers * self.shape.block_matrix_parameters

    @property
    def _buckets(self) -> int:
        return buckets_for(self.shape.layers, self._in_layers)

    @property
    def _values_sent(self) -> float:
        """Each way, by the busiest node. Matrices are owned whole, so among many nodes some own far more."""
        largest = 0 if self.lora else self.shape.largest_matrix
        return (self.nodes - 1) * max(self.parameters / self.nodes, largest)

    def sent_bytes(self, compression: Compression) -> float:
        """Returns what a node sends in a step."""
        level = LEVELS[compression]
        return self._values_sent * (bytes_a_value(level.gradient_bits) + bytes_a_value(level.update_bits))

    def waiting_seconds(self, compression: Compression, link: Link) -> float:
        """What the exchange adds to a step: the part that computing does not hide, and the rounding."""
        level, one_pass = LEVELS[compression], self.seconds / self.micro_batches
        # The embedding and the first layers are the last to have their gradient, and the first to need their update.
        hidden_share = self._in_layers / self.parameters * (1 - 1 / self._buckets)
        seconds = TRIPS_A_STEP * link.latency
        for bits, share in ((level.gradient_bits, 1 - FORWARD_SHARE), (level.update_bits, FORWARD_SHARE)):
            on_link = self._values_sent * bytes_a_value(bits) / link.bytes_per_second
            seconds += on_link - min(on_link * hidden_share, one_pass * share * hidden_share)
        if self.link_within_node:
            bytes_each = (bits_within_a_node(compression) + level.update_bits) / 8
            seconds += (
                self.parameters * (1 - 1 / self.ranks_a_node) * bytes_each / self.link_within_node.bytes_per_second
            )
        if level.gradient_bits < 16:
            a_parameter, a_bucket = ROUNDING_SECONDS[self.device_type]
            seconds += a_parameter * self.parameters + a_bucket * (self._buckets + 1)
        return seconds

    def seconds_for_its_gain(self, compression: Compression, link: Link) -> float:
        """The time in which a run gains as much as in one exact step."""
        return (self.seconds + self.waiting_seconds(compression, link)) * (1 + LEVELS[compression].more_tokens)

    def best_compression(self, link: Link) -> Compression:
        """The level that reaches a loss soonest."""
        seconds = {name: self.seconds_for_its_gain(name, link) for name in LEVELS}
        best = min(seconds, key=seconds.__getitem__)
        return "none" if seconds[best] > (1 - MIN_GAIN) * seconds["none"] else best

    def on_nodes(self, nodes: int) -> Load:
        """Returns the same step, divided among that many such nodes."""
        micro_batches = max(1, round(self.micro_batches * self.nodes / nodes))
        return replace(self, nodes=nodes, seconds=self.seconds * self.nodes / nodes, micro_batches=micro_batches)
