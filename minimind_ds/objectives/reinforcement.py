"""Group relative policy optimisation (GRPO; Shao et al., 2024), with one update for each batch of rollouts."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from torch import Tensor

from minimind_ds.config.batch import IGNORE
from minimind_ds.data.sample.collate import MicroBatch
from minimind_ds.data.sample.examples import Examples, Segment
from minimind_ds.data.sample.prompts import Replies
from minimind_ds.data.sample.sampler import Step
from minimind_ds.model.transformer import Transformer
from minimind_ds.objectives import frozen
from minimind_ds.objectives.balance import balance_sums
from minimind_ds.objectives.objective import LOSS, FrozenModel, Objective, Policy, states_at_targets
from minimind_ds.objectives.rollouts import Group, Rollouts

MIN_DEVIATION = 1e-4


def advantages(rewards: list[float | None]) -> list[float]:
    """How much better each reply is than its group's mean, in the group's (sample) standard deviations.

    A reply that no reward applies to is left out of the group, as in TRL.
    """
    scored = _scored(rewards)
    if len(scored) < 2:
        return [0.0] * len(rewards)
    mean, deviation = np.mean(scored), np.std(scored, ddof=1) + MIN_DEVIATION
    return [0.0 if reward is None else float((reward - mean) / deviation) for reward in rewards]


def _scored(rewards: list[float | None]) -> list[float]:
    return [reward for reward in rewards if reward is not None]


def _figures(groups: list[Group]) -> dict[str, float]:
    rewards = [reward for group in groups for reward in _scored(group.rewards)]
    replies = [reply for group in groups for reply in group.replies]
    logged = dict.fromkeys(name for group in groups for name in group.figures)
    return {
        "reward": float(np.mean(rewards or 0)),
        "reward_deviation": float(np.std(rewards or 0)),
        "reply_tokens": float(np.mean(list(map(len, replies)))),
        "varied_groups": float(np.mean([len(set(_scored(group.rewards))) > 1 for group in groups])),
        "unscored_share": 1 - len(rewards) / len(replies),
        **{name: float(np.mean([one.figures[name] for one in groups if name in one.figures])) for name in logged},
    }


def _segments(group: Group) -> list[Segment]:
    segments = []
    for reply, advantage in zip(group.replies, advantages(group.rewards), strict=True):
        targets = np.array([IGNORE] * (len(group.prompt) - 1) + reply)
        segments.append(Segment(np.array(group.prompt + reply[:-1]), targets, weight=advantage))
    return segments


class Reinforcement(Objective):
    """The mean over a step's reply tokens of -advantage x probability ratio + kl_weight x KL(policy || reference)."""

    name = "GRPO"

    def __init__(self, rollouts: Rollouts, reference: FrozenModel | None, kl_weight: float) -> None:
        self.frozen = reference
        self._rollouts = rollouts
        self._kl_weight = kl_weight

    def prepare(self, step: Step, policy: Policy) -> Step:
        groups = self._rollouts.for_step(step, policy())
        replies = Replies([segment for group in groups for segment in _segments(group)], step.examples.max_seq_len)
        return replace(
            step, examples=replies, rows=replies.rows, targets=replies.targets, figures=_figures(groups), planned=step
        )

    def denominator(self, step: Step) -> int:
        return step.targets

    def sums(self, model: Transformer, batch: MicroBatch) -> dict[str, Tensor]:
        temperature = self._rollouts.sampling.temperature  # the policy is the model as it was sampled
        by_reference = frozen.log_probabilities(self.frozen, model, batch, temperature) if self.frozen else None
        states, routings = states_at_targets(model, batch)
        by_policy = model.lm_head.log_probabilities(states, batch.targets, temperature)
        # The replies come from this very policy, so the ratio is 1 and needs no clipping. Only its gradient matters.
        ratios = (by_policy - by_policy.detach()).exp() * (batch.targets != IGNORE)  # [targets]
        sums = {LOSS: -(batch.sum_by_segment(ratios) * batch.segment_weights).sum(), "entropy": -by_policy.sum()}
        if by_reference is not None:
            difference = by_reference - by_policy
            # Schulman's estimate, which is never negative. The ratio makes its gradient unbiased too, as in TRL.
            sums["kl"] = (ratios * (difference.exp() - difference - 1)).sum()
            sums[LOSS] = sums[LOSS] + self._kl_weight * sums["kl"]
        return sums | balance_sums(routings, batch)

    def trial_loss(self, model: Transformer, batch: MicroBatch) -> Tensor:
        return frozen.summed_cross_entropy(self.frozen, model, batch)

    def held_out_figures(self, means: dict[str, float], examples: Examples) -> dict[str, float]:
        """The held-out loss is minus the reward, so that the best step is the one with the highest."""
        return means | {LOSS: -means["reward"]}
