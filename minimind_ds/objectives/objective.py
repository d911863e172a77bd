"""The interface between what is trained for and the loop. docs/architecture.md says how to add an objective."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from minimind_ds.data.sample.collate import MicroBatch
from minimind_ds.data.sample.examples import Examples
from minimind_ds.data.sample.sampler import Step
from minimind_ds.model.transformer import Transformer

LOSS = "loss"
# Makes a whole copy of the model as it is now. That is a collective: all ranks call it, or none.
Policy = Callable[[], Transformer]


class Objective(Protocol):
    """A loss that is a sum over examples, divided by a count that is known for the whole step.

    That form is why any split into ranks and micro-batches gives the same update.
    """

    name: str

    def prepare(self, step: Step, policy: Policy) -> Step:
        """The step to train on. An objective with rollouts generates them here; the others return `step` itself."""

    def denominator(self, step: Step) -> int:
        """What the step's sums are divided by, such as its number of targets."""

    def sums(self, model: Transformer, batch: MicroBatch) -> dict[str, Tensor]:
        """LOSS and any metrics, as 0-d tensors that add up over examples. Padding adds nothing.

        Return statistics, and keep none: a micro-batch may be computed twice.
        """

    def held_out_figures(self, means: dict[str, float], examples: Examples) -> dict[str, float]:
        """What an evaluation reports, from the sums over all `examples` divided by their denominators."""
