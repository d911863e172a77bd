"""Sample a group of replies to each of a step's prompts, and have them rewarded. The ranks share the work."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from minimind_ds.config.precision import Precision
from minimind_ds.data.sample.prompts import Prompts
from minimind_ds.data.sample.sampler import Step
from minimind_ds.data.tokenize.tokenizer import Tokenizer
from minimind_ds.files import json_digest
from minimind_ds.inference.generator import Prompt, Sampling, generate
from minimind_ds.model.transformer import Transformer
from minimind_ds.objectives.rewards import Reward, total_rewards
from minimind_ds.runtime import device as devices
from minimind_ds.runtime.cluster import Cluster


class Group(NamedTuple):
    """One prompt's replies, each with the token that ended it."""

    prompt: list[int]
    replies: list[list[int]]
    rewards: list[float]


@dataclass(frozen=True)
class Rollouts:
    """Every rank calls `for_step`, and gets all of the step's groups."""

    tokenizer: Tokenizer
    stop_ids: list[int]
    rewards: list[Reward]
    group_size: int
    sampling: Sampling
    seed: int
    precision: Precision
    cache_bytes: int  # the most that the keys and values of one batch of replies may take
    cluster: Cluster
    should_stop: Callable[[], object] = lambda: None

    def for_step(self, step: Step, model: Transformer) -> list[Group]:
        """In the order of the prompts' ids. After a stop request they are cut short, and the step is dropped."""
        prompts, ids = step.examples, step.example_ids
        assert isinstance(prompts, Prompts)
        own_ids = ids[self.cluster.rank :: self.cluster.size]
        longest = max(len(prompts.tokens(number)) for number in ids) + self.sampling.max_new_tokens
        at_once = max(1, self.cache_bytes // (self.group_size * longest * model.shape.cache_bytes_per_token))
        own: dict[int, Group] = {}
        with self.cluster.failing_together():
            for first in range(0, len(own_ids), at_once):
                own |= self._groups(prompts, own_ids[first : first + at_once], step.start.epoch, model)
        groups = {number: group for theirs in self.cluster.gather(own) for number, group in theirs.items()}
        return [groups[number] for number in ids]

    def _groups(self, prompts: Prompts, ids: list[int], epoch: int, model: Transformer) -> dict[int, Group]:
        # A prompt comes once an epoch, so these name the step too. No reply depends on the others in its batch.
        asked = [
            Prompt(prompts.tokens(number), seed=int(json_digest([self.seed, epoch, number, sample])[:15], 16))
            for number in ids
            for sample in range(self.group_size)
        ]
        replies: list[list[int]] = [[] for _ in asked]
        with devices.autocast(model.device, self.precision):
            for new in generate(model, asked, self.sampling, self.stop_ids, self.tokenizer.size):
                replies[new.prompt].append(new.token)
                if self.should_stop() and all(replies):
                    break
        groups = {}
        for place, number in enumerate(ids):
            own = replies[place * self.group_size : (place + 1) * self.group_size]
            groups[number] = Group(prompts.tokens(number), own, self._rewarded(prompts, number, own))
        return groups

    def _rewarded(self, prompts: Prompts, number: int, replies: list[list[int]]) -> list[float]:
        if self.should_stop():
            return [0.0] * len(replies)
        texts = [self.tokenizer.decode([token for token in reply if token not in self.stop_ids]) for reply in replies]
        return total_rewards(self.rewards, prompts.record(number), texts, replies)
