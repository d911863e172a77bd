"""How often the `answer` reward misjudges a data set's own solutions, and wrong forms of its answers.

python benchmarks/answer_checker.py FILE.jsonl...    with `answer`, and perhaps `solution`, in each record
"""

from __future__ import annotations

import json
import sys
from collections import defaultdict
from pathlib import Path

from minimind_ds.rewards import answer

FORMS = ("\\boxed{{{}}}", "So the final answer is ${}$.", "答案是 ${}$。")


def wrong_answers(right: str) -> dict[str, str]:
    """Without those that happen to be right, such as 1/1."""
    is_plain = right.replace(",", "").lstrip("-").isdigit()
    shifted = str(int(right.replace(",", "")) + 1) if is_plain else f"{right} + 1"
    wrong = {"shifted by one": shifted, "hedged": f"{shifted}$ or ${right}", "hedged, first": f"{right}$ or ${shifted}"}
    if right != "0":
        wrong["negated"] = right[1:] if is_plain and right[0] == "-" else f"-{right}" if is_plain else f"-({right})"
    if right not in ("0", "1", "-1"):
        wrong["inverted"] = f"\\frac{{1}}{{{right}}}"
    return wrong


def main() -> None:
    for name in sys.argv[1:]:
        misjudged: dict[str, list[bool]] = defaultdict(list)
        for record in map(json.loads, Path(name).read_text(encoding="utf-8").splitlines()):
            solution, right = record.get("solution", record["answer"]), record["answer"].rpartition("#### ")[2]
            replies = [("unpaid: its own solution", solution, 1)]
            for form in FORMS:
                replies.append(("unpaid: the right answer", form.format(right), 1))
                replies += [(f"paid: {kind}", form.format(text), 0) for kind, text in wrong_answers(right).items()]
            for kind, reply, due in replies:
                misjudged[kind].append(answer([reply], answer=[record["answer"]]) != [due])
                if misjudged[kind][-1]:
                    print(f"  {kind}: {reply[-100:]!r} for {right!r}")
        for kind, each in misjudged.items():
            print(f"{name}, {kind}: {sum(each)} of {len(each)}")


if __name__ == "__main__":
    main()
