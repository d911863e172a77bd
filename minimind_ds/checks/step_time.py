"""An estimate of a step's time on a card: the passes, in which card and host work side by side, and the update."""

from __future__ import annotations

from dataclasses import dataclass

from minimind_ds.model.grouped_matmul import padding_share
from minimind_ds.model.shape import ModelShape
from minimind_ds.runtime.cards import Card

# An assumption, not a measurement: upstream's published time on an RTX 3090 works out at 46% of its peak.
ASSUMED_PEAK_SHARE = 0.4
# The host's seconds for one layer, from the GPU rehearsal on a Zen 3 core (docs/performance.md).
COMPILED_PASS_SECONDS = 0.001  # forward and backward, for one micro-batch
UNCOMPILED_PASS_SECONDS = 0.003
UPDATE_SECONDS = 0.0007


@dataclass(frozen=True)
class StepTime:
    """One rank's step, without communication."""

    device_seconds: float
    host_seconds: float
    # The host launches the update only once it has the gradient's norm, so the card has nothing else to do meanwhile.
    update_seconds: float

    @property
    def seconds(self) -> float:
        return max(self.device_seconds, self.host_seconds) + self.update_seconds


def _flops_on_a_card(shape: ModelShape, context: float) -> float:
    """For a token, with the padding that its experts compute."""
    flops = shape.flops_per_token(context)
    if shape.experts:
        routed_weights = shape.layers * shape.experts.active * 3 * shape.hidden_size * shape.intermediate_size
        flops += 6 * routed_weights * padding_share(shape.experts.count)
    return flops


def step_time(
    shape: ModelShape,
    card: Card,
    *,
    positions: float,
    context: float,
    micro_batches: int,
    compiled: bool,
    checkpointing: bool,
    frozen: ModelShape | None = None,
    adapters_only: bool = False,
) -> StepTime:
    """For a rank that computes `positions` in 16 bits, each attending to `context` others.

    `frozen` is a teacher or a reference.
    """
    # The forward pass, the activations' gradient and the weights' gradient are each a third of the work.
    passes = 4 / 3 if checkpointing else 1.0
    flops = positions * _flops_on_a_card(shape, context) * (passes - 1 / 3 if adapters_only else passes)
    if frozen:
        flops += positions * _flops_on_a_card(frozen, context) / 3
        passes += frozen.layers / shape.layers / 3
    pass_seconds = COMPILED_PASS_SECONDS if compiled else UNCOMPILED_PASS_SECONDS
    return StepTime(
        device_seconds=flops / (card.peak_tflops * 1e12 * ASSUMED_PEAK_SHARE),
        host_seconds=shape.layers * micro_batches * pass_seconds * passes,
        update_seconds=shape.layers * UPDATE_SECONDS,
    )
