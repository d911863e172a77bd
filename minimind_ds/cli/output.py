"""How commands print: tables for people, or one JSON object and nothing else."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import tyro

from minimind_ds.terminal import masked, printable

JsonFlag = Annotated[bool, tyro.conf.arg(name="json", help="Print one JSON object.")]


def note(message: str) -> None:
    """Print to standard error, which keeps standard output for the result."""
    print(printable(masked(message)), file=sys.stderr, flush=True)


def warn(message: str) -> None:
    """Prints a line to stderr, marked as a warning."""
    note(f"warning: {message}")


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_json(value: dict[str, Any]) -> None:
    """Strict JSON: numbers that are not finite become null."""
    print(json.dumps(_finite(value), ensure_ascii=False, default=str))


def print_table(rows: Sequence[Sequence[Any]]) -> None:
    """Left-aligned columns."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def transcript(messages: Sequence[dict[str, Any]]) -> str:
    """An episode's turns, for people to read."""
    lines = []
    for message in messages:
        if message.get("reasoning_content"):
            lines.append(f"<think>{message['reasoning_content']}</think>")
        if message["content"] or not message.get("tool_calls"):
            lines.append(f"[result] {message['content']}" if message["role"] == "tool" else message["content"])
        for function in (call["function"] for call in message.get("tool_calls", [])):
            lines.append(f"[call] {function['name']} {json.dumps(function['arguments'], ensure_ascii=False)}")
    return printable("\n".join(lines))
