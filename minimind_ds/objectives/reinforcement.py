"""Group relative policy optimisation (GRPO; Shao et al., 2024), with one update for each batch of rollouts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from minimind_ds.config.batch import IGNORE
from minimind_ds.data.sample.collate import MicroBatch
from minimind_ds.data.sample.examples import Examples, Segment
from minimind_ds.data.sample.prompts import Replies
from minimind_ds.data.sample.sampler import Step
from minimind_ds.data.tokenize.chat import ChatFormat
from minimind_ds.inference.generator import Sampling
from minimind_ds.model.transformer import Transformer
from minimind_ds.objectives.balance import balance_sums
from minimind_ds.objectives.log_probabilities import states_at_targets
from minimind_ds.objectives.objective import LOSS, Figures, Objective, Policy, ReplyBudget, RunContext, Trouble
from minimind_ds.objectives.rollouts import Group, Rollouts
from minimind_ds.objectives.watch import Watch
from minimind_ds.rewards.scoring import Rewards, digest_of_rewards
from minimind_ds.run_files import MIN_STEPS_TO_JUDGE, Columns, early_and_late, series

MIN_DEVIATION = 1e-4
COLLAPSED_ENTROPY = 0.01  # nats a token
MIN_VARIED_GROUPS = 0.1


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


@dataclass
class Reinforcement(Objective):
    """The mean over a step's reply tokens of -advantage x probability ratio + kl_weight x KL(policy || reference)."""

    reward: list[str]
    group_size: int = 8
    max_new_tokens: int = 256
    temperature: float = 1.0
    kl_weight: float = 0.0

    name = "GRPO"
    data_kinds = ("prompts",)
    inputs = ("reward",)
    # The loss stays near 0 however the model fares, and the entropy may rise or fall for good reasons.
    watch = Watch(
        "reward",
        "reward",
        higher_is_better=True,
        tolerance=0,
        margin_share=0.5,
        least_margin=0,
        deviation="reward_deviation",
    )
    charts = {
        "reward": "Reward",
        "reply_tokens": "Tokens a reply",
        "varied_groups": "Groups whose rewards differ, %",
        "entropy": "Entropy of the replies",
        "kl": "KL divergence",
    }

    @property
    def has_reference(self) -> bool:
        return self.kl_weight > 0

    @property
    def reply_budget(self) -> ReplyBudget:
        return ReplyBudget(self.group_size, self.max_new_tokens)

    def identity(self) -> dict[str, Any]:
        """The files' folders may differ on another machine."""
        return super().identity() | {"reward": [Path(name).name for name in self.reward]}

    def code_digest(self) -> str:
        return digest_of_rewards(self.reward)

    def begin(self, run: RunContext) -> None:
        super().begin(run)
        self._rollouts = Rollouts(
            tokenizer=run.tokenizer,
            stop_ids=ChatFormat(run.tokenizer).stop_ids,
            rewards=Rewards(self.reward, run.should_stop),
            group_size=self.group_size,
            # With the unlikely tokens cut off, the replies would not be the policy's own.
            sampling=Sampling(self.max_new_tokens, self.temperature, top_k=0, top_p=1.0),
            seed=run.seed,
            precision=run.precision,
            cache_bytes=run.cache_bytes,
            total_steps=run.total_steps,
            cluster=run.cluster,
            warn=run.warn,
            should_stop=run.should_stop,
        )

    def close(self) -> None:
        self._rollouts.rewards.close()

    def prepare(self, step: Step, policy: Policy) -> Step:
        groups = self._rollouts.for_step(step, policy())
        replies = Replies([segment for group in groups for segment in _segments(group)], step.examples.max_seq_len)
        return replace(
            step, examples=replies, rows=replies.rows, targets=replies.targets, figures=_figures(groups), planned=step
        )

    def sums(self, model: Transformer, batch: MicroBatch) -> dict[str, Tensor]:
        temperature = self.temperature  # the policy is the model as it was sampled
        by_reference = self.frozen.log_probabilities(model, batch, temperature) if self.frozen else None
        states, routings = states_at_targets(model, batch)
        by_policy = model.lm_head.log_probabilities(states, batch.targets, temperature)
        # The replies come from this very policy, so the ratio is 1 and needs no clipping. Only its gradient matters.
        ratios = (by_policy - by_policy.detach()).exp() * (batch.targets != IGNORE)  # [targets]
        sums = {LOSS: -(batch.sum_by_segment(ratios) * batch.segment_weights).sum(), "entropy": -by_policy.sum()}
        if by_reference is not None:
            difference = by_reference - by_policy
            # Schulman's estimate, which is never negative. The ratio makes its gradient unbiased too, as in TRL.
            sums["kl"] = (ratios * (difference.exp() - difference - 1)).sum()
            sums[LOSS] = sums[LOSS] + self.kl_weight * sums["kl"]
        return sums | balance_sums(routings, batch)

    def held_out_figures(self, means: dict[str, float], examples: Examples) -> dict[str, float]:
        """The held-out loss is minus the reward, so that the best step is the one with the highest."""
        return means | {LOSS: -means["reward"]}

    def describe(self) -> str:
        return (
            f", by GRPO for {' + '.join(self.reward)}: {self.group_size} replies a prompt, of up to "
            f"{self.max_new_tokens} tokens, temperature {self.temperature:g}, KL weight {self.kl_weight:g}"
        )

    def headline(self, figures: Figures) -> list[str]:
        return [f"reward {figures['reward']:.3f}", f"{figures['reply_tokens']:.0f} tokens a reply"]

    def describe_best(self, loss: float) -> str:
        return f"reward, {-loss:.3f}"

    def step_warning(self, figures: Figures) -> str | None:
        if figures["varied_groups"]:
            return None
        cause = "If that lasts, the prompts are too hard or too easy, or --max-new-tokens is too low."
        if figures["entropy"] < COLLAPSED_ENTROPY:
            cause = "The model always writes the same reply. If it is a poor one, the model has collapsed: lower --lr."
        return f"no group's rewards differ (their mean is {figures['reward']:.3g}), so it teaches nothing. {cause}"

    @classmethod
    def troubles(cls, metrics: Columns) -> Iterator[Trouble]:
        rewards = series(metrics, "reward")
        if len(rewards) < MIN_STEPS_TO_JUDGE:
            return
        early, late = early_and_late(rewards)
        if late <= early:
            yield (
                "Reward not rising",
                f"The reward went from {early:.3f} to {late:.3f}. If it fell, lower --lr or set --kl-weight; if it is "
                "flat, raise --lr, and read the sample replies.",
            )
        _, share = early_and_late(series(metrics, "varied_groups"))
        if share < MIN_VARIED_GROUPS:
            yield (
                "Little left to learn from",
                f"The rewards differ in only {share:.0%} of the groups, and the others teach nothing. Use prompts that "
                "the model gets right only sometimes, or raise --group-size or --temperature.",
            )
