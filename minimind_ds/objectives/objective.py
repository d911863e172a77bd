"""The interface between what is trained for and the loop. docs/architecture.md says how to add an objective."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from minimind_ds.data.sample.collate import MicroBatch
from minimind_ds.data.sample.examples import Examples
from minimind_ds.data.sample.sampler import Step
from minimind_ds.model.attention import DocumentBounds
from minimind_ds.model.transformer import Routings, Transformer
from minimind_ds.objectives.balance import GENTLE_WEIGHTS

LOSS = "loss"
# Gives the whole model as it is now, for a rank to run by itself. All ranks call it, or none: it may be a collective.
Policy = Callable[[], Transformer]


class FrozenModel(Protocol):
    """It computes the way that the `policy` in training does, so that two equal models give equal numbers."""

    def at_targets(self, policy: Transformer, batch: MicroBatch) -> tuple[Transformer, Tensor]:
        """The model whose head to use, and its last hidden states [targets, hidden size]."""


class Objective(ABC):
    """A loss that is a sum over examples, divided by a count that is known for the whole step.

    That form is why any split into ranks and micro-batches gives the same update.
    """

    name: str
    frozen: FrozenModel | None = None  # a reference or a teacher
    routing_weights = GENTLE_WEIGHTS  # for a mixture of experts

    def prepare(self, step: Step, policy: Policy) -> Step:
        """The step to train on. An objective with rollouts generates them here, and may raise `Paused`."""
        return step

    @abstractmethod
    def denominator(self, step: Step) -> int:
        """What the step's sums are divided by, such as its number of targets."""

    @abstractmethod
    def sums(self, model: Transformer, batch: MicroBatch) -> dict[str, Tensor]:
        """LOSS and any metrics, as 0-d tensors that add up over examples. Padding adds nothing.

        Return statistics, and keep none: a micro-batch may be computed twice.
        """

    def total_loss(self, sums: dict[str, Tensor]) -> Tensor:
        """What the gradient is taken of. LOSS leaves out the routers' losses, so it compares with a dense model's."""
        for_routers = [weight * sums[name] for name, weight in self.routing_weights.items() if name in sums]
        return sum(for_routers, start=sums[LOSS])

    def trial_loss(self, model: Transformer, batch: MicroBatch) -> Tensor:
        """For the checks before step 1: a sum over random tokens, through the kernels that `sums` uses."""
        return self.total_loss(self.sums(model, batch))

    def held_out_figures(self, means: dict[str, float], examples: Examples) -> dict[str, float]:
        """What an evaluation reports, from the sums over all `examples` divided by their denominators."""
        return means


def states_at_targets(model: Transformer, batch: MicroBatch) -> tuple[Tensor, Routings]:
    """The last hidden states where there is a target, [targets, hidden size]. Prompts and padding go no further."""
    hidden, routings = model.with_routings(batch.inputs, DocumentBounds(batch.positions, batch.offsets))
    return hidden.flatten(0, 1).index_select(0, batch.target_indices), routings
