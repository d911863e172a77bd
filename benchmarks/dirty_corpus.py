"""Plant copies, spam and test questions in a clean corpus, and count what `clean` finds and what else it takes.

python benchmarks/dirty_corpus.py CORPUS.jsonl OUT [TEST_SET.jsonl...]
OUT gets dirty.jsonl, cleaned/ and, from the corpus as it is, untouched/.
"""

from __future__ import annotations

import json
import random
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

from xopen import xopen

PLANTED = 300  # of each kind, in each language
WORD = re.compile(r"[\u4e00-\u9fff]|[A-Za-z]+")
KEYWORDS = {"English": "buy cheap pills online best price free casino bonus win", "Chinese": "免费 优惠 加微信 赚钱"}
TO_FULL_WIDTH = {code: code + 0xFEE0 for code in range(0x21, 0x7F)}


def language_of(text: str) -> str:
    return "Chinese" if re.search(r"[\u4e00-\u9fff]", text) else "English"


def edited(text: str, chance: random.Random) -> str:
    """One word in 30 is replaced, and a line is added."""
    words = WORD.findall(text)
    return WORD.sub(lambda word: chance.choice(words) if chance.random() < 1 / 30 else word[0], text) + "\nShare this"


def spam(text: str, language: str, chance: random.Random) -> str:
    kinds = [
        lambda: " ".join(chance.choices(KEYWORDS[language].split(), k=chance.randint(60, 200))),
        lambda: f"{text[:60]} " * chance.randint(8, 30),
        lambda: "".join(chance.choices("#*=~|<>/-_ ", k=200)),
        lambda: text.replace("'", "’").replace(". ", "… ").encode().decode("cp1252", "replace") + " â€œ â€™",
    ]
    if language == "Chinese":
        kinds.append(lambda: text.encode().decode("gbk", "replace"))
    return chance.choice(kinds)()


def planted(texts: list[str], questions: list[str], chance: random.Random) -> list[dict[str, str]]:
    records = []
    for language in KEYWORDS:
        own = [text for text in texts if language_of(text) == language and len(WORD.findall(text)) >= 50]
        asked = [question for question in questions if language_of(question) == language]
        makers = {
            "copies": lambda text: text.upper().translate(TO_FULL_WIDTH).replace("\n", "  "),
            "near copies": lambda text: edited(text, chance),
            "spam": lambda text: spam(text, language, chance),  # noqa: B023
            "test questions": lambda text: f"{text[:150]}\n{chance.choice(asked)}\n{chance.choice(own)[-150:]}",  # noqa: B023
        }
        for kind, make in list(makers.items())[: 4 if asked else 3]:
            records += [
                {"text": make(text), "planted": f"{language} {kind}"} for text in chance.choices(own, k=PLANTED)
            ]
    return records


def removed_by_clean(source: Path, out: Path, *flags: str) -> list[dict[str, str]]:
    command = [sys.executable, "-m", "minimind_ds", "clean", source, "--out", out, *flags]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return list(map(json.loads, (out / "removed.jsonl").read_bytes().splitlines()))


def main(corpus: Path, out: Path, *tests: Path) -> None:
    texts = [json.loads(line)["text"] for line in xopen(corpus, "rb")]
    items = [json.loads(line) for test in tests for line in xopen(test, "rb")]
    # An item of XCOPA is a premise with its two choices.
    questions = [
        " ".join(filter(None, map(item.get, ("premise", "choice1", "choice2")))) or item["question"] for item in items
    ]
    records = planted(texts, questions, random.Random(0))
    out.mkdir(parents=True, exist_ok=True)
    (out / "dirty.jsonl").write_text(
        "".join(json.dumps(one) + "\n" for one in [{"text": text} for text in texts] + records)
    )
    against = ["--against", *map(str, tests)] if tests else []
    found = Counter(one.get("planted") for one in removed_by_clean(out / "dirty.jsonl", out / "cleaned", *against))
    for kind, count in Counter(record["planted"] for record in records).items():
        print(f"{kind}: {found[kind] / count:.1%} found")
    sizes = Counter(map(language_of, texts))
    lost = Counter((language_of(one["text"]), one["reason"]) for one in removed_by_clean(corpus, out / "untouched"))
    for (language, reason), count in sorted(lost.items()):
        print(f"{language} corpus itself, {reason}: {count} of {sizes[language]}, {count / sizes[language]:.2%}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
