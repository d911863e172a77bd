"""The files that tour.sh starts from: python examples/tour_data.py FOLDER

The conversations have two flaws that real ones have too, and which the later stages mend. Their writer often adds and
subtracts without the calculator, which a small model imitates and gets wrong. And half of the practice and test
questions are worded as no conversation is. No two questions share a pair of numbers.
"""

from __future__ import annotations

import json
import random
import sys
from pathlib import Path

from word_problems import CALCULATOR, Record, pairs_of_numbers, problem, write_lines

from minimind_ds.data.read.demo_text import write_demo_text
from minimind_ds.files import atomic_folder, default_cache_dir

CONVERSATIONS, PRACTICE_QUESTIONS, TEST_QUESTIONS, SOLVED_IN_TEXT = 2400, 400, 300, 4000
SHARE_WITHOUT_CALCULATOR = {"+": 0.8, "-": 0.4, "*": 0.0}


def write_tour_data(folder: Path) -> None:
    chance = random.Random(0)
    numbers = pairs_of_numbers(CONVERSATIONS + 3 * PRACTICE_QUESTIONS + TEST_QUESTIONS + SOLVED_IN_TEXT, chance)

    def questions(count: int) -> list[dict[str, Record]]:
        return [problem(*numbers.pop(), chance, is_new_wording=index % 2 == 1) for index in range(count)]

    def conversation() -> Record:
        sign = chance.choice(list(SHARE_WITHOUT_CALCULATOR))
        forms = problem(*numbers.pop(), chance, sign=sign)
        form = "without-tool" if chance.random() < SHARE_WITHOUT_CALCULATOR[sign] else "with-tool"
        return forms[form] | {"tools": [CALCULATOR]}

    write_lines(folder / "conversations.jsonl", [conversation() for _ in range(CONVERSATIONS)])
    for number in (1, 2, 3):
        write_lines(folder / f"practice-{number}.jsonl", [forms["prompt"] for forms in questions(PRACTICE_QUESTIONS)])
    test = questions(TEST_QUESTIONS)
    write_lines(folder / "test.jsonl", [forms["prompt"] for forms in test])

    # Python's documentation and solved problems, with the faults of a real crawl: copies, and leaked test questions.
    # The solved problems teach the model to copy a number, which it needs for a tool call.
    documentation = list(map(json.loads, write_demo_text(default_cache_dir()).read_bytes().splitlines()))
    solved = [problem(*numbers.pop(), chance) for _ in range(SOLVED_IN_TEXT)] + test[:20]
    raw = documentation + documentation[::5] + [forms["text"] for forms in solved]
    chance.shuffle(raw)
    write_lines(folder / "raw.jsonl", raw)


if __name__ == "__main__" and not Path(sys.argv[1]).exists():
    with atomic_folder(Path(sys.argv[1])) as partial:
        write_tour_data(partial)
