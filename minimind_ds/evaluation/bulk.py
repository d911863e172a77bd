"""`generate --data`: answer the prompts that a file does not have yet, and add the kept replies to it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from minimind_ds.config.replies import TABLE_SUFFIXES, ReplySettings, Sampling
from minimind_ds.data.read.documents import PromptRecord
from minimind_ds.data.read.messages import TOOL_FIELDS
from minimind_ds.errors import InputError
from minimind_ds.evaluation.answerer import Answerer, PromptFiles, joined_ranks, watched
from minimind_ds.evaluation.reply_file import Note, ReplyFile
from minimind_ds.evaluation.reply_table import ReplyTable, journal_line
from minimind_ds.files import file_digest
from minimind_ds.generation.episode import DEFAULT_MAX_TURNS
from minimind_ds.objectives.groups import Group, GroupMetrics

Keep = Literal["all", "best", "pairs"]
SAID = ("content", "tool_calls")


def kept_lines(
    number: int, record: PromptRecord, group: Group, keep: Keep, min_reward: float | None
) -> list[dict[str, Any]]:
    """With pairs, `min_reward` is for the chosen reply.

    A reply that was cut off is never chosen. It is written only where every reply is, and `train` leaves it out.
    """
    prompt, tools = record.conversation.messages, record.conversation.tools
    source = {name: value for name, value in record.columns.items() if name.strip().lower() not in TOOL_FIELDS}
    shared = ({"tools": tools} if tools else {}) | {"prompt_index": number, "source": source}
    replies = list(zip(group.scores.totals, group.episodes, strict=True))

    def is_good_enough(reward: float | None) -> bool:
        return min_reward is None or (reward is not None and reward >= min_reward)

    if keep == "all" and min_reward is None:
        kept = replies
    elif keep == "all":
        kept = [(reward, episode) for reward, episode in replies if is_good_enough(reward) and not episode.is_cut]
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
            return [sides | {"chosen_reward": best[0], "rejected_reward": worst[0]} | shared] if is_pair else []
        kept = [best]
    return [
        {"messages": prompt + episode.messages}
        | ({"reward": reward} if group.scores.each else {})
        | {name: round(value, 4) for name, value in episode.certainty.items()}
        | ({"cut": True} if episode.is_cut else {})
        | shared
        for reward, episode in kept
    ]


def _deciding(settings: ReplySettings, defaults: Sampling, model: str, files: PromptFiles) -> dict[str, Any]:
    """Returns all that the replies depend on, by its flag. A file of rewards or tools may be mended in between."""
    return {
        "model": model,
        "data": files.digest,
        **asdict(settings.sampling(defaults, settings.model)),
        **settings.model_dump(include={"samples", "reward_weights", "thinking"}),
        "seed": settings.seed or 0,
        "reward": [Path(name).name for name in settings.reward],
        "tools": [Path(name).name for name in settings.tools],
        "max_turns": settings.max_turns or DEFAULT_MAX_TURNS,
        "api_extra": settings.api_fields or None,
        "choices": settings.choices and file_digest(settings.choices),
        "no_choices": settings.no_choices or None,
    }


def write_replies(
    settings: ReplySettings, out: Path, keep: Keep, min_reward: float | None, note: Callable[[str], None]
) -> dict[str, Any] | None:
    """Under a launcher every rank calls it, and the first one writes the file and gets a summary."""
    is_table = out.suffix.lower() in TABLE_SUFFIXES
    # A table holds predictions, which should be the likeliest ones.
    defaults = Sampling(temperature=0.0) if is_table and not settings.asks_for_sampling else Sampling()
    with joined_ranks() as ranks, ExitStack() as cleanup:
        say = note if ranks.is_leader else lambda message: None
        answerer = ranks.run_on_all(lambda: Answerer(settings, defaults, ranks, say, cleanup))
        files = ranks.run_on_all(answerer.prompt_files)
        backend, identify = ranks.run_on_all(lambda: answerer.open_model(settings.model))
        opened: list[ReplyFile] = []  # on the first rank
        tables: list[ReplyTable] = []

        def open_file() -> Note:
            if out.resolve() in {path.resolve() for path in files.paths}:
                raise InputError(f"--out {out} is among the files of --data. Choose one elsewhere.")
            deciding = _deciding(settings, defaults, identify(), files) | {"keep": keep, "min_reward": min_reward}
            if is_table:
                tables.append(ReplyTable(out, files))
            opened.append(
                cleanup.enter_context(closing(ReplyFile(tables[0].journal if tables else out, deciding, out)))
            )
            return opened[0].note.model_copy(deep=True)

        before: Note = ranks.run_on_leader(open_file)
        if done := before.done - len(before.failed):
            say(f"{done:,} of {files.count:,} prompts are done already")
        metrics = GroupMetrics(bool(settings.tools))
        answers = answerer.answers(backend, files, before.is_open)
        for answer in watched(answers, files.count, done, say, ranks.is_leader, first_new=before.done):
            lines: list[dict[str, Any]] | None = None
            if answer.group:
                metrics.add(answer.group)
                lines = kept_lines(answer.number, answer.record, answer.group, keep, min_reward)
            if is_table and lines:
                lines = list(map(journal_line, lines))
            for file in opened:
                file.add(answer.number, lines)
        for table in tables:
            table.write(opened[0])
    if not opened:
        return None
    means = metrics.means()
    if means.get("cut_share"):
        sequel = "as the column `cut` says" if is_table else "so `train` will not get them"
        say(f"note: {means['cut_share']:.1%} of the new replies were cut off, {sequel}")
    if settings.reward and "reward" in means:
        say(f"the new replies' mean reward is {means['reward']:.3f}")
    summary = {
        "out": out,
        "prompts": files.count,
        "lines": opened[0].note.lines,
        "failed_prompts": opened[0].note.failed,
    }
    return summary | ({"rows": files.rows} if is_table else {})
