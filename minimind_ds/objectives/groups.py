"""One prompt's episodes with their rewards, and the metrics that GRPO and `eval` report of many such groups."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from minimind_ds.data.read.documents import PromptRecord
from minimind_ds.generation.episode import Episode
from minimind_ds.rewards.built_in import is_looping, last_turn
from minimind_ds.rewards.scoring import Progress, Rewards, Scores


class Group(NamedTuple):
    """The episodes of one prompt."""

    episodes: list[Episode]
    scores: Scores

    @classmethod
    def scored(
        cls, record: PromptRecord, episodes: list[Episode], rewards: Rewards, has_tools: bool, progress: Progress
    ) -> Group:
        replies, ids = [episode.messages for episode in episodes], [episode.tokens for episode in episodes]
        is_cut = [episode.is_cut for episode in episodes]
        are_labels = any(episode.certainty for episode in episodes)
        return cls(episodes, rewards.score(record, replies, ids, is_cut, progress, has_tools, are_labels))

    @property
    def rewards(self) -> list[float]:
        """Of the episodes that have one."""
        return [total for total in self.scores.totals if total is not None]


class GroupMetrics:
    """Means over the episodes of the groups that it is given."""

    def __init__(self, has_tools: bool, groups: Iterable[Group] = ()) -> None:
        self._has_tools = has_tools
        self._sums: dict[str, float] = defaultdict(float)
        self._counts: Counter[str] = Counter()
        for group in groups:
            self.add(group)

    def add(self, group: Group) -> None:
        values: dict[str, list[float]] = defaultdict(list)
        values["reward"] += group.rewards
        values["squared reward"] += [reward**2 for reward in group.rewards]
        values["varied_groups"].append(len(set(group.rewards)) > 1)
        for episode, total in zip(group.episodes, group.scores.totals, strict=True):
            values["reply_tokens"].append(episode.reply_tokens)
            values["cut_share"].append(episode.is_cut)
            values["loop_share"].append(is_looping(last_turn(episode.messages)))
            values["unscored_share"].append(total is None)
            if self._has_tools:
                values["tool_calls"].append(episode.tool_calls)
                values["tool_error_share"] += [call < episode.tool_errors for call in range(episode.tool_calls)]
        for name, own in group.scores.each.items():
            values[f"reward/{name}"] += [value for value in own if value is not None]
        for name, value in group.scores.metrics.items():
            values[f"metric/{name}"].append(value)
        for name, some in values.items():
            self._sums[name] += math.fsum(some)
            self._counts[name] += len(some)

    def means(self) -> dict[str, float]:
        """Returns the means by their keys in metrics.jsonl. A mean of nothing is 0."""
        means = {name: total / max(1, self._counts[name]) for name, total in self._sums.items()}
        variance = means.pop("squared reward", 0.0) - means.get("reward", 0.0) ** 2
        return means | {"reward_deviation": math.sqrt(max(0.0, variance))}
