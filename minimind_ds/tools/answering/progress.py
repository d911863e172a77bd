"""How far the prompts have come, and those that got no reply."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator

from tqdm import tqdm

from minimind_ds.errors import RunError
from minimind_ds.tools.answering.answerer import Answer

PLAIN_LINE_SECONDS = 10
MAX_NAMED_FAILURES = 10
MAX_FAILURES_IN_A_ROW = 50


def watched(
    answers: Iterable[Answer], total: int, done: int, say: Callable[[str], None], speaks: bool, first_new: int = 0
) -> Iterator[Answer]:
    """A bar on a terminal, and elsewhere a line now and then. A server that has gone away ends the command.

    Prompts before `first_new` have failed before, so their failing again says nothing about the server.
    """
    failures = in_a_row = 0
    last_line = time.monotonic()
    with tqdm(total=total, initial=done, unit=" prompts", leave=False, disable=None if speaks else True) as bar:
        for count, answer in enumerate(answers, done + 1):
            bar.update()
            if bar.disable and time.monotonic() - last_line > PLAIN_LINE_SECONDS:
                last_line = time.monotonic()
                say(f"{count:,} of {total:,} prompts")
            in_a_row = in_a_row + 1 if answer.failure and answer.failure.is_outage and answer.number >= first_new else 0
            if answer.failure:
                failures += 1
                if failures <= MAX_NAMED_FAILURES:
                    bar.clear()
                    say(
                        f"warning: no reply to prompt {answer.number} ({answer.record.place}): {answer.failure.failure}"
                    )
            yield answer
            if in_a_row >= MAX_FAILURES_IN_A_ROW:
                raise RunError(
                    f"the server has failed on {in_a_row} prompts in a row. Run the same command once it is back."
                )
