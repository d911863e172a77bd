"""Direct preference optimisation (DPO; Rafailov et al., 2023) on pairs of a chosen and a rejected reply."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from minimind_ds.data.sample.collate import MicroBatch
from minimind_ds.data.sample.packing import each_piece
from minimind_ds.data.sample.sampler import Step
from minimind_ds.model.transformer import Transformer
from minimind_ds.objectives.log_probabilities import states_at_targets
from minimind_ds.objectives.objective import LOSS, Metrics, Objective, Policy, RunContext, Trouble, Watch, overfitting
from minimind_ds.objectives.replies import step_of_replies
from minimind_ds.run_files import MIN_STEPS_TO_JUDGE, Columns, early_and_late, series


@dataclass
class DPO(Objective):
    """The mean over a step's pairs of -log sigmoid(the chosen reply's reward - the rejected one's).

    A reply's reward is beta x log(its probability by the policy / by the reference).
    """

    dpo_beta: float = 0.1
    dpo_loss: str = "sum"  # with "mean", a reply's log-probability is divided by its length
    dpo_sft_weight: float = 1.0

    name = "DPO"
    data_kinds = ("pairs",)
    repacks_steps = True
    # DPO's own loss falls even as the model is ruined, so long as the rejected replies suffer more.
    watch = Watch("chosen_loss", "loss on the chosen replies", tolerance=0.1)
    grad_norm_warning = 100.0  # the loss is for a whole reply and not for a token, so a healthy gradient is larger
    charts = {
        "reward_accuracy": "Pairs ranked right, %",
        "chosen_loss": "Loss on the chosen replies",
        "chosen_reward": "Reward of the chosen replies",
        "rejected_reward": "Reward of the rejected replies",
        "reward_margin": "Reward margin",
    }

    @property
    def has_reference(self) -> bool:
        return True

    def begin(self, run: RunContext) -> None:
        super().begin(run)
        self._shares = run.shares_prompts

    def model_notes(self) -> dict[str, Any]:
        return {"dpo_beta": self.dpo_beta, "dpo_loss": self.dpo_loss}  # so that `eval` gives the run's own metrics

    def prepare(self, step: Step, policy: Policy) -> Step:
        """Both sides go after one copy of their prompt."""
        return step_of_replies(step, [step.readable.read(piece) for piece in each_piece(step.pieces)], self._shares)

    def total_loss(self, sums: dict[str, Tensor]) -> Tensor:
        """DPO's loss alone is content to make both replies less likely. The cross-entropy holds the chosen one up."""
        loss = super().total_loss(sums)
        return loss + self.dpo_sft_weight * sums["chosen_loss"] if self.dpo_sft_weight else loss

    def sums(self, model: Transformer, batch: MicroBatch) -> dict[str, Tensor]:
        by_reference = self.frozen.log_probabilities(model, batch) if self.frozen else 0.0  # `eval` may have none
        states = states_at_targets(model, batch)
        by_policy = model.lm_head.log_probabilities(states, batch.targets)
        # Subtracted token by token: the difference of two long sums would lose its digits.
        rewards = self.dpo_beta * batch.sum_by_segment(by_policy - by_reference)  # [segments]
        lengths = batch.targets_by_segment
        if self.dpo_loss == "mean":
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
        }

    def describe(self) -> str:
        return f", by DPO: beta {self.dpo_beta:g}, on the {self.dpo_loss} of a reply's log-probabilities"

    def headline(self, metrics: Metrics) -> list[str]:
        accuracy, chosen = metrics["reward_accuracy"], metrics["chosen_loss"]
        return [*super().headline(metrics), f"accuracy {accuracy:.1%}", f"chosen replies' loss {chosen:.3f}"]

    @classmethod
    def troubles(cls, metrics: Columns) -> Iterator[Trouble]:
        """The loss starts at ln 2, where the model is its own reference."""
        losses = series(metrics, LOSS)
        _, late = early_and_late(losses)
        if len(losses) >= MIN_STEPS_TO_JUDGE and late > 0.99 * math.log(2):
            remedy = "Raise --lr, and see with prepare --show 3 that the sides differ in a way that can be learnt."
            if late > 1.05 * math.log(2):
                remedy = "Lower --lr."
            yield "No preference learnt", f"The loss began at 0.693 and is now {late:.3f}. {remedy}"
        yield from overfitting(metrics)
