"""Run a group of episodes for each of a step's prompts, and have them rewarded. The ranks share the work."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from minimind_ds.config.sampling import Sampling
from minimind_ds.data.sample.prompts import Prompts
from minimind_ds.data.sample.sampler import Step
from minimind_ds.data.tokenize.chat import ChatFormat
from minimind_ds.inference.decoding import Decoder
from minimind_ds.inference.episode import Request, seed_of
from minimind_ds.inference.local import LocalResponder
from minimind_ds.inference.toolbox import Toolbox
from minimind_ds.model.transformer import Transformer
from minimind_ds.objectives.groups import Group
from minimind_ds.objectives.objective import RunContext
from minimind_ds.rewards.calling import Progress
from minimind_ds.rewards.scoring import Rewards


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
        """In the order of the prompts' ids. After a stop request it raises `Paused`."""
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
        responder = LocalResponder(
            decoder, self.chat, self.cache_bytes, self.toolbox, self.max_turns, self.run.should_stop
        )
        own: dict[int, Group] = {}
        with cluster.failing_together():
            episodes = dict(responder.episodes(requests))
            for place, number in enumerate(own_ids):
                group = [episodes[place * size + sample] for sample in range(size)]
                own[number] = Group.scored(prompts.record(number), group, self.rewards, bool(self.toolbox), progress)
        self.cache_bytes = responder.cache_bytes  # lower, if memory ran out
        groups = {number: group for theirs in cluster.gather(own) for number, group in theirs.items()}
        return [groups[number] for number in step.example_ids]

    def close(self) -> None:
        self.rewards.close()
        if self.toolbox:
            self.toolbox.close()

    def _seed(self, prompts: Prompts, number: int, step: Step, sample: int) -> int:
        """A prompt comes once an epoch, so that names the step too."""
        prompt = prompts.record(number).conversation if self.run.rules.seeds_by_content else number
        return seed_of(self.run.seed, step.start.epoch, prompt, sample)
