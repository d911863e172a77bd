"""Which of a prompt's replies `generate` keeps, as records that `train` reads."""

from __future__ import annotations

from typing import Any, Literal

from minimind_ds.data.read.documents import PromptRecord
from minimind_ds.data.read.messages import TOOL_FIELDS
from minimind_ds.objectives.groups import Group

Keep = Literal["all", "best", "pairs"]
SAID = ("content", "tool_calls")


def kept_lines(
    number: int, record: PromptRecord, group: Group, keep: Keep, min_reward: float | None
) -> list[dict[str, Any]]:
    """With pairs, `min_reward` is for the chosen reply."""
    prompt, tools = record.conversation.messages, record.conversation.tools
    source = {name: value for name, value in record.columns.items() if name.strip().lower() not in TOOL_FIELDS}
    shared = ({"tools": tools} if tools else {}) | {"prompt_index": number, "source": source}
    replies = list(zip(group.scores.totals, group.episodes, strict=True))

    def is_good_enough(reward: float | None) -> bool:
        return min_reward is None or (reward is not None and reward >= min_reward)

    if keep == "all":
        kept = [(reward, episode) for reward, episode in replies if is_good_enough(reward)]
    else:
        whole = [(reward, episode) for reward, episode in replies if reward is not None and not episode.is_cut]
        whole = [(reward, one) for reward, one in whole if any(one.messages[-1].get(key) for key in SAID)]
        if not whole:
            return []
        best, worst = (pick(whole, key=lambda reply: reply[0]) for pick in (max, min))
        if not is_good_enough(best[0]):
            return []
        if keep == "pairs":
            sides = {"prompt": prompt, "chosen": best[1].messages, "rejected": worst[1].messages}
            is_pair = best[0] > worst[0] and best[1].messages != worst[1].messages
            return [sides | {"chosen_reward": best[0], "rejected_reward": worst[0]} | shared] * is_pair
        kept = [best]
    return [
        {"messages": prompt + episode.messages}
        | ({"reward": reward} if group.scores.each else {})
        | ({"cut": True} if episode.is_cut else {})
        | shared
        for reward, episode in kept
    ]
