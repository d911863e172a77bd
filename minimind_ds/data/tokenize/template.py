"""Render a chat template as transformers does, within a bound on the work that it may do."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

# Loop rounds and calls in one rendering: so many, and some more for each message.
MAX_STEPS, MAX_STEPS_A_MESSAGE = 200_000, 1000
MAX_REPETITION = 1_000_000
# What `strftime_now` gives. The real date would change the tokens from one day to the next.
TODAY = datetime(2025, 1, 1)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _BoundedSandbox(ImmutableSandboxedEnvironment):
    """A template comes with a downloaded model, and must not be able to hang the run."""

    intercepted_binops = frozenset(["*", "**"])
    steps_left = 0

    def spend_step(self) -> None:
        self.steps_left -= 1
        if self.steps_left < 0:
            _refuse("it loops without end")

    def counted(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self.spend_step()
            yield item

    def call(self, context: Any, function: Any, /, *arguments: Any, **options: Any) -> Any:  # type: ignore[override]
        self.spend_step()
        return super().call(context, function, *arguments, **options)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        sizes = [abs(side) if isinstance(side, int | float) else len(side) for side in (left, right)]
        if sizes[0] * sizes[1] > MAX_REPETITION or (operator == "**" and sizes[1] > 64):
            _refuse(f"it computes too large a value with {operator}")
        return super().call_binop(context, operator, left, right)


class ChatTemplate:
    """A compiled template. Every failure of it is a `jinja2.TemplateError`."""

    def __init__(self, source: str, bos: str, eos: str) -> None:
        sandbox = _BoundedSandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        sandbox.filters["counted"] = sandbox.counted
        sandbox.globals |= {"raise_exception": _refuse, "bos_token": bos, "eos_token": eos}
        sandbox.globals["strftime_now"] = TODAY.strftime
        # transformers' {% generation %} only marks the replies, which we find by ourselves.
        tree = sandbox.parse(re.sub(r"(\{%-?\s*)(end)?generation\b", r"\1\2with", source))
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = nodes.Filter(loop.iter, "counted", [], [], None, None, lineno=loop.lineno)
        tree.set_environment(sandbox)
        self._sandbox = sandbox
        self._template = sandbox.from_string(tree)

    def render(self, messages: list[Any], tools: Any, **switches: bool) -> str:
        """The conversation as text."""
        self._sandbox.steps_left = MAX_STEPS + MAX_STEPS_A_MESSAGE * len(messages)
        try:
            return self._template.render(messages=messages, tools=tools, **switches)
        except jinja2.TemplateError:
            raise
        except Exception as error:  # a template is a program, and fails as any does
            raise jinja2.TemplateError(f"{type(error).__name__}: {error}") from None
