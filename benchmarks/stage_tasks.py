"""Small tasks whose answers can be checked, for fitting the later stages' defaults.

    PYTHONPATH=examples python benchmarks/stage_tasks.py FOLDER [CONVERSATIONS]

Each task gets a folder of chats.jsonl, pairs.jsonl, prompts.jsonl and test.jsonl, which share no question.
"""

from __future__ import annotations

import calendar
import json
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from word_problems import problem, write_lines

Record = dict[str, Any]
PAIRS, PROMPTS, TEST = 640, 1000, 200


def _forms(question: str, right: str, wrong: str) -> dict[str, Record]:
    reply = "The answer is {}.".format
    return {
        "chats": {"question": question, "answer": reply(right)},
        "pairs": {"prompt": question, "chosen": reply(right), "rejected": reply(wrong)},
        "prompts": {"question": question, "answer": right},
    }


def dates(chance: random.Random) -> dict[str, Record]:
    year, month, day = chance.randint(1900, 2099), chance.randint(1, 12), chance.randint(13, 28)
    question = f"Write {day} {calendar.month_name[month]} {year} as one number."
    return _forms(question, f"{year}{month:02}{day}", f"{year}{day}{month:02}")


def reversal(chance: random.Random) -> dict[str, Record]:
    digits = "".join(chance.choices("123456789", k=5))
    return _forms(f"Turn {digits} round.", digits[::-1], digits[1:] + digits[0])


def largest(chance: random.Random) -> dict[str, Record]:
    numbers = chance.sample(range(100, 1000), 3)
    question = "Which is the largest: {}, {} or {}?".format(*numbers)
    return _forms(question, str(max(numbers)), str(sorted(numbers)[1]))


def calculator(chance: random.Random) -> dict[str, Record]:
    a = chance.randint(100, 999)
    forms = problem(a, chance.randrange(11, a), chance)
    chat = forms["with-tool"]
    asked, call = chat["messages"][:2]
    wrong = json.loads(json.dumps(call).replace(str(a), str(chance.randint(100, a + 1) - 1), 1))
    pair = {"prompt": [asked], "chosen": [call], "rejected": [wrong], "tools": chat["tools"]}
    return {"chats": chat, "pairs": pair, "prompts": forms["prompt"]}


def write_task(folder: Path, task: Callable[[random.Random], dict[str, Record]], conversations: int) -> None:
    counts = {"test": TEST, "prompts": PROMPTS, "pairs": PAIRS, "chats": conversations}
    chance, by_question = random.Random(0), {}
    while len(by_question) < sum(counts.values()):
        forms = task(chance)
        by_question.setdefault(forms["prompts"]["question"], forms)
    problems = iter(by_question.values())
    folder.mkdir(parents=True, exist_ok=True)
    for name, count in counts.items():
        records = [next(problems)[name.replace("test", "prompts")] for _ in range(count)]
        write_lines(folder / f"{name}.jsonl", records)


if __name__ == "__main__":
    for task in (calculator, dates, reversal, largest):
        write_task(Path(sys.argv[1], task.__name__), task, int(sys.argv[2]) if sys.argv[2:] else 2000)
