"""What GRPO and on-policy distillation share: the model writes the replies that a step trains on."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from minimind_ds.config.batch import IGNORE
from minimind_ds.config.replies import Sampling
from minimind_ds.data.sample.collate import MicroBatch
from minimind_ds.data.sample.examples import SHOWN_PROMPT_TOKENS, Segment
from minimind_ds.data.sample.prompts import Prompts
from minimind_ds.data.sample.sampler import Step
from minimind_ds.data.tokenize.chat import ChatFormat
from minimind_ds.generation.decoding import Decoder
from minimind_ds.generation.episode import DEFAULT_MAX_TURNS, Request, seed_of
from minimind_ds.generation.local import LocalBackend
from minimind_ds.model.transformer import Transformer
from minimind_ds.objectives.groups import Group, GroupMetrics
from minimind_ds.objectives.objective import Metrics, Objective, Policy, ReplyBudget, RunContext, Watch
from minimind_ds.objectives.replies import step_of_replies
from minimind_ds.rewards.scoring import Progress, Rewards
from minimind_ds.tools.toolbox import Toolbox
from minimind_ds.worker import digest_of_files


@dataclass
class Rollouts:
    """Every rank calls `for_step`, and gets all of the step's groups."""

    run: RunContext
    chat: ChatFormat
    sampling: Sampling
    rewards: Rewards
    group_size: int
    toolbox: Toolbox | None
    max_turns: int
    cache_bytes: int

    def __post_init__(self) -> None:
        self._warn = functools.cache(self.run.warn)  # each warning once

    def for_step(self, step: Step, model: Transformer) -> list[Group]:
        """Returns the groups in the order of the prompts' ids. After a stop request it raises `Paused`."""
        prompts, cluster, size = step.examples, self.run.cluster, self.group_size
        assert isinstance(prompts, Prompts)
        own_ids = step.example_ids[cluster.rank :: cluster.size]
        requests = [
            Request(
                prompts.record(number).conversation, self._seed(prompts, number, step, sample), prompts.tokens(number)
            )
            for number in own_ids
            for sample in range(size)
        ]
        progress = Progress(step.steps_done, self.run.total_steps, step.start.epoch)
        decoder = Decoder(
            model, self.sampling, self.chat.stop_ids, self.chat.tokenizer.size, self.run.precision, self._warn
        )
        backend = LocalBackend(decoder, self.chat, self.cache_bytes, self.toolbox, self.max_turns, self.run.should_stop)
        own: dict[int, Group] = {}
        with cluster.failing_together():
            episodes = dict(backend.episodes(requests))
            for place, number in enumerate(own_ids):
                group = [episodes[place * size + sample] for sample in range(size)]
                own[number] = Group.scored(prompts.record(number), group, self.rewards, bool(self.toolbox), progress)
        self.cache_bytes = backend.cache_bytes  # lower, if memory ran out
        groups = {number: group for theirs in cluster.gather(own) for number, group in theirs.items()}
        return [groups[number] for number in step.example_ids]

    def close(self) -> None:
        self.rewards.close()
        if self.toolbox:
            self.toolbox.close()

    def _seed(self, prompts: Prompts, number: int, step: Step, sample: int) -> int:
        """A prompt comes once an epoch, so that names the step too."""
        return seed_of(self.run.seed, step.start.epoch, prompts.record(number).conversation, sample)


MIN_DEVIATION = 1e-4
# The loss stays near 0 however the model fares, and the entropy may rise or fall for good reasons.
BY_REWARD = Watch(
    "reward",
    "reward",
    higher_is_better=True,
    tolerance=0,
    margin_share=0.5,
    least_margin=0,
    deviation="reward_deviation",
)


def advantages(rewards: list[float | None]) -> list[float]:
    """How much better each reply is than its group's mean, in the group's (sample) standard deviations.

    A reply that no reward applies to is left out of the group, as in TRL.
    """
    scored = [reward for reward in rewards if reward is not None]
    if len(scored) < 2:
        return [0.0] * len(rewards)
    mean, deviation = np.mean(scored), np.std(scored, ddof=1) + MIN_DEVIATION
    return [0.0 if reward is None else float((reward - mean) / deviation) for reward in rewards]


def _segments(group: Group) -> list[Segment]:
    """The targets are exactly the ids that the model chose, each turn's end included, and never a tool's result."""
    segments = []
    for episode, advantage in zip(group.episodes, advantages(group.scores.totals), strict=True):
        tokens = np.array(episode.prompt + episode.tokens)
        targets = np.where([False] * len(episode.prompt) + episode.is_written, tokens, IGNORE)
        segments.append(Segment(tokens[:-1], targets[1:], weight=advantage))
    return segments


@dataclass(kw_only=True)
class OnRollouts(Objective):
    """A subclass has the loss. Each segment is an episode, and its weight is its advantage."""

    reward: list[str] = field(default_factory=list)
    group_size: int = 8
    max_new_tokens: int = 256
    temperature: float = 1.0
    reward_weights: list[float] = field(default_factory=list)
    thinking: bool | None = None
    tools: list[str] = field(default_factory=list)
    max_turns: int | None = None
    tool_timeout: float | None = None

    data_kinds = ("prompts",)
    repacks_steps = True
    inputs: ClassVar[tuple[str, ...]] = ("reward", "tools", "tool_timeout")
    charts = {
        "reward": "Reward",
        "reply_tokens": "Tokens a reply",
        "varied_groups": "Groups whose rewards differ, %",
        "tool_calls": "Tool calls a reply",
        "tool_error_share": "Tool calls that failed, %",
        "cut_share": "Replies that were cut off, %",
        "loop_share": "Replies that loop, %",
        "entropy": "Entropy of the replies",
        "kl": "KL divergence",
    }

    @property
    def reply_budget(self) -> ReplyBudget:
        return ReplyBudget(self.group_size, self.max_new_tokens, self.tools, self.thinking)

    def identity(self) -> dict[str, Any]:
        """The files' folders may differ on another machine."""
        named = {"reward": self.reward, "tools": self.tools}
        return super().identity() | {
            flag: [Path(name).name for name in names] for flag, names in named.items() if names
        }

    def code_digest(self) -> str:
        return digest_of_files(reward=self.reward, tools=self.tools)

    def begin(self, run: RunContext) -> None:
        super().begin(run)
        self._latest: list[Group] = []
        chat = ChatFormat(run.tokenizer, self.thinking)
        if chat.warning:
            run.warn(chat.warning)
        self._rollouts = Rollouts(
            run,
            chat,
            # With the unlikely tokens cut off, the replies would not be the policy's own.
            Sampling(self.max_new_tokens, self.temperature, top_k=0, top_p=1.0),
            Rewards(self.reward, self.reward_weights, run.should_stop),
            self.group_size,
            Toolbox(self.tools, self.tool_timeout, run.should_stop) if self.tools else None,
            self.max_turns or DEFAULT_MAX_TURNS,
            run.cache_bytes,
        )

    def close(self) -> None:
        self._rollouts.close()

    def prepare(self, step: Step, policy: Policy) -> Step:
        model = policy()
        self._latest = groups = self._rollouts.for_step(step, model)
        episodes = [episode for group in groups for episode in group.episodes]
        targets = sum(episode.reply_tokens for episode in episodes)
        metrics = GroupMetrics(bool(self.tools), groups).means()
        metrics["entropy"] = -sum(episode.log_probability for episode in episodes) / targets
        replies = [_segments(group) for group in groups]
        if not self.frozen and not model.shape.experts:
            # A reply with no advantage adds nothing to the gradient, so it only counts in the denominator.
            useful = ([segment for segment in group if segment.weight] for group in replies)
            replies = list(filter(None, useful)) or [replies[0][:1]]
        return replace(
            step_of_replies(step, replies, self._rollouts.run.shares_prompts), targets=targets, metrics=metrics
        )

    def latest_sample(self) -> str:
        """The best and the worst episode of one prompt, whole."""
        group = next((group for group in self._latest if len(set(group.rewards)) > 1), self._latest[0])
        by_reward = dict(zip(group.scores.totals, group.episodes, strict=True))
        decode = self._rollouts.chat.tokenizer.decode
        parts = [decode(group.episodes[0].prompt[-SHOWN_PROMPT_TOKENS:])]
        for reward in dict.fromkeys([max(group.rewards, default=None), min(group.rewards, default=None)]):
            parts.append(
                f"--- reward {reward if reward is None else round(reward, 3)}\n{decode(by_reward[reward].tokens)}"
            )
        return "\n".join(parts)

    def _settings_in_words(self) -> str:
        weights = [f"{weight:g} x " for weight in self.reward_weights] or [""] * len(self.reward)
        rewards = " + ".join(weight + name for weight, name in zip(weights, self.reward, strict=True))
        replies = "1 reply" if self.group_size == 1 else f"{self.group_size} replies"
        line = f"{replies} a prompt, of up to {self.max_new_tokens} tokens, temperature {self.temperature:g}"
        if self.tools:
            line += f"\nwith the tools {' '.join(self.tools)}, in up to {self.max_turns or DEFAULT_MAX_TURNS} turns"
        return f" for {rewards}: {line}" if rewards else f": {line}"

    def headline(self, metrics: Metrics) -> list[str]:
        parts = [f"reward {metrics['reward']:.3f}"] if self.reward else []
        parts.append(f"{metrics['reply_tokens']:.0f} tokens a reply")
        if self.tools:
            parts.append(f"{metrics['tool_calls']:.2f} tool calls, of which {metrics['tool_error_share']:.0%} failed")
        return parts


def policy_gradient_loss(log_probabilities: Tensor, batch: MicroBatch) -> tuple[Tensor, Tensor]:
    """The sum of -advantage x probability ratio, and the ratios [targets].

    The replies come from this very policy, so a ratio is 1 and needs no clipping. Only its gradient matters.
    """
    ratios = (log_probabilities - log_probabilities.detach()).exp() * (batch.targets != IGNORE)
    return -(batch.sum_by_segment(ratios) * batch.segment_weights).sum(), ratios
