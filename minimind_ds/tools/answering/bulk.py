"""`generate --data`: answer the prompts that a file does not have yet, and add the kept replies to it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from minimind_ds.config.replies import ReplySettings
from minimind_ds.config.sampling import Sampling
from minimind_ds.errors import InputError
from minimind_ds.inference.episode import DEFAULT_MAX_TURNS
from minimind_ds.objectives.groups import GroupFigures
from minimind_ds.tools.answering.answerer import Answerer, PromptFiles, joined_ranks
from minimind_ds.tools.answering.kept_replies import Keep, kept_lines
from minimind_ds.tools.answering.progress import watched
from minimind_ds.tools.answering.reply_file import Note, ReplyFile


def _deciding(settings: ReplySettings, model: str, files: PromptFiles) -> dict[str, Any]:
    """All that the replies depend on, by its flag. A file of rewards or tools may be mended in between."""
    return {
        "model": model,
        "data": files.digest,
        **asdict(settings.sampling(Sampling(), settings.model)),
        **settings.model_dump(include={"samples", "reward_weights", "thinking"}),
        "seed": settings.seed or 0,
        "reward": [Path(name).name for name in settings.reward],
        "tools": [Path(name).name for name in settings.tools],
        "max_turns": settings.max_turns or DEFAULT_MAX_TURNS,
    }


def write_replies(
    settings: ReplySettings, out: Path, keep: Keep, min_reward: float | None, note: Callable[[str], None]
) -> dict[str, Any] | None:
    """Under a launcher every rank calls it, and the first one writes the file and gets a summary."""
    with joined_ranks() as ranks, ExitStack() as cleanup:
        say = note if ranks.is_leader else lambda message: None
        answerer = ranks.run_on_all(
            lambda: Answerer(settings, Sampling(), ranks, lambda text: say(f"warning: {text}"), cleanup)
        )
        files = ranks.run_on_all(answerer.prompt_files)
        responder, identify = ranks.run_on_all(lambda: answerer.open_model(settings.model))
        opened: list[ReplyFile] = []  # on the first rank

        def open_file() -> Note:
            if out.resolve() in {path.resolve() for path in files.paths}:
                raise InputError(f"--out {out} is among the files of --data. Choose one elsewhere.")
            deciding = _deciding(settings, identify(), files) | {"keep": keep, "min_reward": min_reward}
            opened.append(cleanup.enter_context(closing(ReplyFile(out, deciding))))
            return opened[0].note.model_copy(deep=True)

        before: Note = ranks.run_on_leader(open_file)
        if done := before.done - len(before.failed):
            say(f"{done:,} of {files.count:,} prompts are done already")
        figures, skipped = GroupFigures(bool(settings.tools)), 0
        answers = answerer.answers(responder, files, before.is_open)
        for answer in watched(answers, files.count, done, say, ranks.is_leader, first_new=before.done):
            lines: list[dict[str, Any]] | None = None
            if answer.group:
                figures.add(answer.group)
                lines = kept_lines(answer.number, answer.record, answer.group, keep, min_reward)
            elif answer.failure and not answer.failure.may_retry:
                lines, skipped = [], skipped + 1
            for file in opened:
                file.add(answer.number, lines)
    if not opened:
        return None
    means = figures.means()
    if skipped:
        say(f"warning: {skipped:,} prompts could not be given to the model, and are left out")
    if means.get("cut_share"):
        say(f"note: --max-new-tokens or --max-turns cut off {means['cut_share']:.1%} of the new replies")
    if settings.reward and "reward" in means:
        say(f"the new replies' mean reward is {means['reward']:.3f}")
    return {"out": out, "prompts": files.count, "lines": opened[0].note.lines, "failed_prompts": opened[0].note.failed}
