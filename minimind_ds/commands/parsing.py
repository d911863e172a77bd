"""Flags from a pydantic model, with every invalid value reported at once."""

from __future__ import annotations

import io
import re
from contextlib import redirect_stderr
from typing import Any, TypeVar

import tyro
from pydantic import BaseModel, ValidationError

from minimind_ds.config.settings import flag_name
from minimind_ds.errors import InputError

Model = TypeVar("Model", bound=BaseModel)


def parse(model: type[Model], command: str, arguments: list[str]) -> Model:
    def unvalidated(self: Any, /, **values: Any) -> None:
        self.__dict__.update(values)

    # tyro would stop at the first invalid value, so it fills a copy of the model that checks nothing.
    lenient = type(model.__name__, (model,), {"__init__": unvalidated, "__doc__": model.__doc__})
    complaint = io.StringIO()
    try:
        with redirect_stderr(complaint):
            parsed: Any = tyro.cli(lenient, prog=f"minimind-ds {command}", args=arguments)
    except SystemExit as end:
        if not end.code:
            raise
        raise InputError(_unboxed(complaint.getvalue())) from None
    try:
        return model.model_validate(vars(parsed))
    except ValidationError as invalid:
        raise InputError("\n  ".join(_describe(problem) for problem in invalid.errors())) from None


def _unboxed(panel: str) -> str:
    lines = (re.sub(r"\x1b\[[\d;]*m|[\u2500-\u257f]", "", line).strip() for line in panel.splitlines())
    return "\n  ".join(filter(None, lines))


def _describe(problem: Any) -> str:
    message = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return str(message)
    flag = flag_name(problem["loc"][0])
    return f"{flag} is required" if problem["type"] == "too_short" else f"{flag} {problem['input']}: {message}"
