"""The files that tour.sh starts from: python examples/tour_data.py FOLDER

Half of the practice and test questions are worded as no conversation is. Fine-tuning alone gets many of those wrong, so
the later stages have something to teach. No two questions share a pair of numbers.
"""

from __future__ import annotations

import json
import random
import sys
from pathlib import Path

from word_problems import Record, pairs_of_numbers, problem, write_lines

from minimind_ds.data.read.demo_text import write_demo_text
from minimind_ds.files import atomic_folder, default_cache_dir

CONVERSATIONS, PRACTICE_QUESTIONS, TEST_QUESTIONS, SOLVED_IN_TEXT = 3000, 400, 300, 1000


def write_tour_data(folder: Path) -> None:
    chance = random.Random(0)
    numbers = pairs_of_numbers(CONVERSATIONS + 3 * PRACTICE_QUESTIONS + TEST_QUESTIONS + SOLVED_IN_TEXT, chance)

    def problems(count: int, form: str = "prompt", has_new_wordings: bool = True) -> list[Record]:
        return [problem(*numbers.pop(), chance, has_new_wordings and index % 2 == 1)[form] for index in range(count)]

    write_lines(folder / "conversations.jsonl", problems(CONVERSATIONS, "with-tool", has_new_wordings=False))
    for number in (1, 2, 3):
        write_lines(folder / f"practice-{number}.jsonl", problems(PRACTICE_QUESTIONS))
    test = problems(TEST_QUESTIONS)
    write_lines(folder / "test.jsonl", test)

    # Python's documentation and solved problems, with the faults of a real crawl: copies, and leaked test questions.
    documentation = list(map(json.loads, write_demo_text(default_cache_dir()).read_bytes().splitlines()))
    solved = problems(SOLVED_IN_TEXT, has_new_wordings=False) + test[:20]
    raw = documentation + documentation[::5] + [{"text": "{question} {answer}".format(**item)} for item in solved]
    chance.shuffle(raw)
    write_lines(folder / "raw.jsonl", raw)


if __name__ == "__main__" and not Path(sys.argv[1]).exists():
    with atomic_folder(Path(sys.argv[1])) as partial:
        write_tour_data(partial)
