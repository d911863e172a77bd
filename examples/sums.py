"""Sums in English and Chinese: a task that a tiny model can learn in a minute, with answers that can be checked."""

from __future__ import annotations

import itertools
import json
import random
from pathlib import Path
from typing import Any

LARGEST = 29
HELD_OUT = 100
# A question, a whole sentence that answers it, and a curt answer.
LANGUAGES = (
    ("What is {a} + {b}?", "The sum is {total}.", "Eh, {total}."),
    ("{a} + {b} 等于几？", "答案是 {total}。", "呃，{total}。"),
)
Record = dict[str, Any]


def _records(a: int, b: int, language: tuple[str, ...]) -> dict[str, list[Record]]:
    question, whole, curt = (text.format(a=a, b=b, total=a + b) for text in language)
    return {
        "chats": [{"question": question, "answer": reply} for reply in (whole, curt)],
        "pairs": [{"prompt": question, "chosen": whole, "rejected": curt}],
        "prompts": [{"question": question, "answer": a + b}],
    }


def write_sums(folder: Path) -> None:
    """chats.jsonl, pairs.jsonl and prompts.jsonl; and valid-chats.jsonl and so on, of sums that those lack."""
    sums = list(itertools.product(range(LARGEST + 1), repeat=2))
    random.Random(0).shuffle(sums)
    folder.mkdir(parents=True, exist_ok=True)
    for prefix, some in (("valid-", sums[:HELD_OUT]), ("", sums[HELD_OUT:])):
        each = [_records(a, b, language) for a, b in some for language in LANGUAGES]
        for kind in each[0]:
            lines = [json.dumps(record, ensure_ascii=False) + "\n" for records in each for record in records[kind]]
            (folder / f"{prefix}{kind}.jsonl").write_text("".join(lines), encoding="utf-8")
