"""What `eval --reward` makes of a model's answers."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Iterable
from statistics import fmean
from typing import Any

from minimind_ds.config.labels import folded_label
from minimind_ds.errors import RunError
from minimind_ds.evaluation.answerer import Answer
from minimind_ds.evaluation.intervals import difference_interval, mean_interval
from minimind_ds.objectives.groups import Group, GroupMetrics
from minimind_ds.rewards.expected import CHECKERS, reference_of

SHOWN_REPLIES, SHOWN_CONFUSIONS = 3, 5
MEANS = ("reply_tokens", "cut_share", "loop_share", "unscored_share", "tool_calls", "tool_error_share")


def _passes(group: Group) -> list[bool]:
    """A reply passes if `answer` gives it 1 or, without that reward, if all that apply give it at least 1."""
    each = group.scores.each
    by_reply = zip(*([each[name] for name in CHECKERS if name in each] or each.values()), strict=True)
    return [min((value for value in values if value is not None), default=0) >= 1 for values in by_reply]


class Scorecard:
    """This holds one model's scores."""

    def __init__(self, answers: Iterable[Answer], has_tools: bool) -> None:
        self._figures = GroupMetrics(has_tools)
        self._rewards: dict[int, float] = {}  # each prompt's mean
        self._passed: list[bool] = []
        self._worst: list[tuple[float, int, dict[str, Any]]] = []
        self._choices: Counter[tuple[str, str, bool]] = Counter()  # the right label, the chosen one, and the verdict
        self._spellings: dict[str, str] = {}  # each label's first
        self.failed = 0
        for answer in answers:
            if answer.group is None:  # leaving it out would score the model on the easy prompts alone
                self.failed += 1
                self._rewards[answer.number] = 0.0
                self._passed.append(False)
            else:
                self._add(answer, answer.group)
        if len(self._rewards) == self.failed:
            raise RunError("no prompt got a reply that a reward applies to")

    def _add(self, answer: Answer, group: Group) -> None:
        self._figures.add(group)
        if not group.rewards:
            return
        passes = _passes(group)
        self._rewards[answer.number] = fmean(group.rewards)
        self._passed.append(any(passes))
        if group.episodes[0].certainty and (right := reference_of(answer.record.columns).answers):
            label = self._spellings.setdefault(folded_label(right[0].whole), right[0].whole)
            self._choices[label, group.episodes[0].messages[0]["content"], passes[0]] += 1
        wrong = [
            (total, place) for place, total in enumerate(group.scores.totals) if total is not None and not passes[place]
        ]
        if wrong:
            reward, place = min(wrong)
            shown = {
                "prompt_index": answer.number,
                "prompt": answer.record.conversation.messages[-1]["content"],
                "messages": group.episodes[place].messages,
                "expected": [one.text for one in reference_of(answer.record.columns).answers],
                "reward": reward,
            }
            self._worst = heapq.nsmallest(SHOWN_REPLIES, [*self._worst, (reward, answer.number, shown)])

    def metrics(self) -> dict[str, Any]:
        """The keys of `eval --json`. The intervals are over prompts, since one prompt's replies are alike."""
        means, rewards = self._figures.means(), list(self._rewards.values())
        return {
            "prompts": len(rewards),
            "failed_prompts": self.failed,
            "reward": fmean(rewards),
            "reward_interval": mean_interval(rewards),
            "rewards": {key.partition("/")[2]: value for key, value in means.items() if key.startswith("reward/")},
            "pass_at_k": fmean(self._passed),
            "pass_at_k_interval": mean_interval(self._passed),
            **{key: means[key] for key in MEANS if key in means},
            "wrong_replies": [shown for _, _, shown in self._worst],
        } | (self._of_labels() if self._choices else {})

    def _of_labels(self) -> dict[str, Any]:
        """Returns what always giving the commonest label would get, each label's recall, and the usual mistakes."""
        classes = Counter(right for right, _, _ in self._choices.elements())
        found = Counter(right for right, _, is_right in self._choices.elements() if is_right)
        recalls = {label: found[label] / rows for label, rows in classes.most_common()}
        [(label, rows)] = classes.most_common(1)
        confusions = [
            {"expected": right, "reply": chosen, "prompts": count}
            for (right, chosen, is_right), count in self._choices.most_common()
            if not is_right
        ]
        share = rows / len(self._rewards)
        return {
            "majority_label": label,
            "majority_share": share,
            "balanced_accuracy": fmean(recalls.values()),
            "recalls": recalls,
            "confusions": confusions[:SHOWN_CONFUSIONS],
        }

    def against(self, other: Scorecard) -> dict[str, Any]:
        """This model's reward less the other's, on the prompts that both have one for."""
        differences = [
            own - other._rewards[number] for number, own in self._rewards.items() if number in other._rewards
        ]
        if not differences:
            raise RunError("there is no prompt that both models have a reward for")
        return {
            "against_reward": fmean(other._rewards.values()),
            "difference": fmean(differences),
            "difference_interval": difference_interval(differences),
        }
