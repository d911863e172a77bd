"""Sample a group of replies to each of a step's prompts, and have them rewarded. The ranks share the work."""

from __future__ import annotations

import gc
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from minimind_ds.config.precision import Precision
from minimind_ds.data.sample.prompts import Prompts
from minimind_ds.data.sample.sampler import Step
from minimind_ds.data.tokenize.tokenizer import Tokenizer
from minimind_ds.errors import Paused, RunError
from minimind_ds.files import json_digest
from minimind_ds.inference.generator import Prompt, Sampling, generate
from minimind_ds.model.transformer import Transformer
from minimind_ds.rewards.calling import Progress
from minimind_ds.rewards.scoring import Rewards
from minimind_ds.runtime import device as devices
from minimind_ds.runtime.cluster import Cluster


class Group(NamedTuple):
    """One prompt's replies, each with the token that ended it."""

    prompt: list[int]
    replies: list[list[int]]
    rewards: list[float | None]  # None where no reward applies
    figures: dict[str, float]  # what the reward functions logged


@dataclass
class Rollouts:
    """Every rank calls `for_step`, and gets all of the step's groups."""

    tokenizer: Tokenizer
    stop_ids: list[int]
    rewards: Rewards
    group_size: int
    sampling: Sampling
    seed: int
    precision: Precision
    cache_bytes: int  # the most that the keys and values of one batch of replies may take
    total_steps: int
    cluster: Cluster
    warn: Callable[[str], None] = lambda message: None
    should_stop: Callable[[], object] = lambda: None

    def for_step(self, step: Step, model: Transformer) -> list[Group]:
        """In the order of the prompts' ids. After a stop request it raises `Paused`."""
        prompts, ids = step.examples, step.example_ids
        assert isinstance(prompts, Prompts)
        own_ids = ids[self.cluster.rank :: self.cluster.size]
        # A prompt comes once an epoch, so these name the step too. No reply depends on the others in its batch.
        asked = [
            Prompt(prompts.tokens(number), int(json_digest([self.seed, step.start.epoch, number, sample])[:15], 16))
            for number in own_ids
            for sample in range(self.group_size)
        ]
        progress = Progress(step.steps_done, self.total_steps, step.start.epoch)
        own: dict[int, Group] = {}
        with self.cluster.failing_together():
            replies = self._within_memory(asked, model)
            for place, number in enumerate(own_ids):
                group = replies[place * self.group_size : (place + 1) * self.group_size]
                texts = [self.tokenizer.decode([one for one in reply if one not in self.stop_ids]) for reply in group]
                scores = self.rewards.score(prompts.record(number), texts, group, progress)
                own[number] = Group(prompts.tokens(number), group, scores.totals, scores.figures)
        groups = {number: group for theirs in self.cluster.gather(own) for number, group in theirs.items()}
        return [groups[number] for number in ids]

    def _within_memory(self, asked: list[Prompt], model: Transformer) -> list[list[int]]:
        """If memory runs out, this and all later batches are halved, which changes no reply."""
        replies: list[list[int]] = []
        longest = max((len(prompt.tokens) for prompt in asked), default=0) + self.sampling.max_new_tokens
        bytes_a_reply = longest * model.shape.cache_bytes_per_token
        while batch := asked[len(replies) :][: max(1, self.cache_bytes // bytes_a_reply)]:
            try:
                replies += self._replies(batch, model)
                continue
            except (RuntimeError, MemoryError) as error:
                if not devices.is_out_of_memory(error):
                    raise
            if len(batch) == 1:
                raise RunError("out of memory while sampling a single reply. Lower --max-new-tokens or --max-seq-len.")
            self.cache_bytes = len(batch) // 2 * bytes_a_reply
            self.warn(f"out of memory: sampling {len(batch) // 2} replies at once. The replies stay the same.")
            gc.collect()
            devices.release_memory(model.device)
        return replies

    def _replies(self, asked: list[Prompt], model: Transformer) -> list[list[int]]:
        replies: list[list[int]] = [[] for _ in asked]
        with devices.autocast(model.device, self.precision):
            for new in generate(model, asked, self.sampling, self.stop_ids, self.tokenizer.size):
                replies[new.prompt].append(new.token)
                if self.should_stop():
                    raise Paused
        return replies
