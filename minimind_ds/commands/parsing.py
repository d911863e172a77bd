"""Flags from a pydantic model, with every invalid value reported at once."""

from __future__ import annotations

import dataclasses
import inspect
import io
import re
from contextlib import redirect_stderr
from typing import Annotated, Any, TypeVar

import tyro
from pydantic import BaseModel, ValidationError

from minimind_ds.config.settings import flag_name
from minimind_ds.errors import InputError

Model = TypeVar("Model", bound=BaseModel)


def _unchecked_copy(model: type[BaseModel]) -> type:
    """tyro would stop at the first invalid value, so it fills a dataclass that checks nothing.

    The fields are in the order for --help: the required ones, then the model's own, then its bases'.
    """
    names = [name for base in model.__mro__ for name in inspect.get_annotations(base) if name in model.model_fields]
    fields = []
    for name in sorted(dict.fromkeys(names), key=lambda name: not model.model_fields[name].is_required()):
        info = model.model_fields[name]
        default: Any = dataclasses.MISSING if info.is_required() else info.get_default(call_default_factory=True)
        # Where None stands for a default that depends on other things, the description says which.
        hint = "" if default in (None, False, []) else None
        marks: list[Any] = [tyro.conf.arg(help=info.description, help_behavior_hint=hint), tyro.conf.DisallowNone]
        marks += [tyro.conf.FlagCreatePairsOff] * (default is False)
        annotation = Annotated[(info.rebuild_annotation(), *marks)]  # type: ignore[valid-type]
        if isinstance(default, list):
            fields.append((name, annotation, dataclasses.field(default_factory=default.copy)))
        else:
            fields.append((name, annotation, dataclasses.field(default=default)))
    return dataclasses.make_dataclass(model.__name__, fields, namespace={"__doc__": model.__doc__})


def parse(model: type[Model], command: str, arguments: list[str]) -> Model:
    complaint = io.StringIO()
    try:
        with redirect_stderr(complaint):
            parsed: Any = tyro.cli(_unchecked_copy(model), prog=f"minimind-ds {command}", args=arguments)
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
    # What stands between these two headings is tyro's account of our type annotations.
    return re.sub(r"Got errors:.*Argument helptext:\s*", "", "\n  ".join(filter(None, lines)), flags=re.DOTALL)


def _describe(problem: Any) -> str:
    message = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return str(message)
    flag = flag_name(problem["loc"][0])
    return f"{flag} is required" if problem["type"] == "too_short" else f"{flag} {problem['input']}: {message}"
