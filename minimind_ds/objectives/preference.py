"""Direct preference optimisation (DPO; Rafailov et al., 2023) on pairs of a chosen and a rejected reply."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from minimind_ds.config.batch import IGNORE
from minimind_ds.data.sample.collate import MicroBatch
from minimind_ds.data.sample.sampler import Step
from minimind_ds.model.transformer import Transformer
from minimind_ds.objectives import frozen
from minimind_ds.objectives.balance import balance_sums
from minimind_ds.objectives.objective import LOSS, FrozenModel, Objective, states_at_targets


class Preference(Objective):
    """The mean over a step's pairs of -log sigmoid(the chosen reply's reward - the rejected one's).

    A reply's reward is beta x log(its probability by the policy / by the reference).
    """

    name = "DPO"

    def __init__(self, reference: FrozenModel | None, beta: float, per_token: bool) -> None:
        """With `per_token`, a reply's log-probability is divided by its length. Only `eval` has no `reference`."""
        self.frozen = reference
        self._beta = beta
        self._per_token = per_token

    def denominator(self, step: Step) -> int:
        return len(step.pieces)

    def sums(self, model: Transformer, batch: MicroBatch) -> dict[str, Tensor]:
        by_reference = frozen.log_probabilities(self.frozen, model, batch) if self.frozen else 0.0
        states, routings = states_at_targets(model, batch)
        by_policy = model.lm_head.log_probabilities(states, batch.targets)
        # Subtracted token by token: the difference of two long sums would lose its digits.
        rewards = self._beta * batch.sum_by_segment(by_policy - by_reference)  # [segments]
        lengths = batch.sum_by_segment((batch.targets != IGNORE).float()).clamp(min=1)
        if self._per_token:
            rewards = rewards / lengths
        # A pair is two neighbouring segments, with the weights 1 and -1. Filler has 0.
        margins = (rewards * batch.segment_weights).view(-1, 2).sum(1)  # [pairs]
        is_pair = batch.segment_weights[0::2] != 0
        is_chosen, is_rejected = batch.segment_weights > 0, batch.segment_weights < 0
        return {
            LOSS: (-F.logsigmoid(margins) * is_pair).sum(),
            "reward_margin": margins.sum(),
            "reward_accuracy": (margins > 0).float().sum(),
            "chosen_reward": (rewards * is_chosen).sum(),
            "rejected_reward": (rewards * is_rejected).sum(),
            "chosen_loss": -(batch.sum_by_segment(by_policy) / lengths * is_chosen).sum(),  # cross-entropy a token
            **balance_sums(routings, batch, each_segment=0.5),
        }

    def trial_loss(self, model: Transformer, batch: MicroBatch) -> Tensor:
        return frozen.summed_cross_entropy(self.frozen, model, batch)
