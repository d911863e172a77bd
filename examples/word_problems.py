"""Word problems in English and Chinese, whose numbers a small model cannot work out but can hand to a calculator.

python examples/word_problems.py FOLDER [CONVERSATIONS]
"""

from __future__ import annotations

import json
import random
import sys
from pathlib import Path
from typing import Any

# What `--tools calculator` shows a model. Teach it with the very words that it will see.
CALCULATOR = {
    "type": "function",
    "function": {
        "name": "calculator",
        "description": "Do arithmetic.",
        "parameters": {
            "type": "object",
            "properties": {"expression": {"type": "string", "description": "Such as 2 * (3 + 4)"}},
            "required": ["expression"],
        },
    },
}
# For each operation, the last English and the last Chinese wording are never trained on.
WORDINGS = {
    "+": (
        [
            "A shop has {a} {things} and gets {b} more. How many now?",
            "Add {a} {things} and {b} {things}.",
            "There are {a} {things} here and {b} there. How many in all?",
            "A shop has {a} {things} here and {b} more there. How many?",
        ],
        [
            "店里有{a}个{things}，又进了{b}个，现在有几个？",
            "{a}个{things}加上{b}个，一共有几个？",
            "有{a}个{things}，又加上{b}个，是几个？",
        ],
    ),
    "-": (
        [
            "A shop has {a} {things} and sells {b}. How many are left?",
            "From {a} {things} take away {b}.",
            "There are {a} {things}, and {b} are lost. How many now?",
            "Of {a} {things} a shop sells {b}. How many are there now?",
        ],
        [
            "店里有{a}个{things}，卖了{b}个，还剩几个？",
            "{a}个{things}减去{b}个，还有几个？",
            "有{a}个{things}，卖了{b}个，现在有几个？",
        ],
    ),
    "*": (
        [
            "A shop has {a} boxes of {b} {things} each. How many in all?",
            "Multiply {a} {things} by {b}.",
            "There are {a} rows with {b} {things} each. How many?",
            "There are {a} boxes with {b} {things} in each. How many {things}?",
        ],
        [
            "店里有{a}箱{things}，每箱{b}个，一共有几个？",
            "{a}个{things}乘以{b}，是几个？",
            "有{a}箱{things}，每箱有{b}个，是几个？",
        ],
    ),
}
THINGS = (["apples", "books", "cups", "pens", "eggs"], ["苹果", "杯子", "鸡蛋", "本子"])
ANSWERS = ("The answer is {}.", "答案是{}。")
PROMPTS, HELD_OUT = 2000, 300
Record = dict[str, Any]


def problem(a: int, b: int, chance: random.Random, is_new_wording: bool = False, sign: str = "") -> dict[str, Record]:
    """One problem, as each kind of record. Its operation is drawn at random, unless `sign` names it."""
    sign, language = sign or chance.choice(list(WORDINGS)), chance.randrange(2)
    *seen, unseen = WORDINGS[sign][language]
    question = (unseen if is_new_wording else chance.choice(seen)).format(
        a=a, b=b, things=chance.choice(THINGS[language])
    )
    result = {"+": a + b, "-": a - b, "*": a * b}[sign]
    call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": f"{a} {sign} {b}"}}}
    asked, answered = (
        {"role": "user", "content": question},
        {"role": "assistant", "content": ANSWERS[language].format(result)},
    )
    through_tool = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": str(result)},
    ]
    return {
        "with-tool": {"messages": [asked, *through_tool, answered], "tools": [CALCULATOR]},
        "without-tool": {"messages": [asked, answered]},
        "prompt": {"question": question, "answer": result},
        "text": {"text": f"{question} {a} {sign} {b} = {result}. {answered['content']}"},
    }


def pairs_of_numbers(count: int, chance: random.Random) -> list[tuple[int, int]]:
    """No two are the same."""
    return chance.sample([(a, b) for a in range(100, 1000) for b in range(11, a)], count)


def write_lines(path: Path, records: list[Record]) -> None:
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), encoding="utf-8")


def write_word_problems(folder: Path, conversations: int = 8000) -> None:
    """Conversations with and without the tool, prompts for GRPO, and two test sets. No two share a pair of numbers."""
    chance = random.Random(0)
    numbers = pairs_of_numbers(conversations + PROMPTS + 2 * HELD_OUT, chance)
    files = {
        "test": ("prompt", HELD_OUT),
        "test-new-wordings": ("prompt", HELD_OUT),
        "prompts": ("prompt", PROMPTS),
        "with-tool without-tool": (None, conversations),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for names, (form, count) in files.items():
        problems = [problem(*numbers.pop(), chance, "new-wordings" in names) for _ in range(count)]
        for name in names.split():
            write_lines(folder / f"{name}.jsonl", [problem[form or name] for problem in problems])


if __name__ == "__main__":
    write_word_problems(Path(sys.argv[1]), *map(int, sys.argv[2:]))
