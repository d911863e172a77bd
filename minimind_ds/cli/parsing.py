"""Flags from a pydantic model, with every invalid value reported at once."""

from __future__ import annotations

import dataclasses
import inspect
import io
import re
from collections.abc import Iterable
from contextlib import redirect_stderr
from typing import Annotated, Any

import tyro
from pydantic import BaseModel, create_model
from pydantic.fields import FieldInfo

from minimind_ds.config.settings import Model, flag_name, validated
from minimind_ds.errors import InputError, suggestion

# What other trainers call our flags.
OTHER_NAMES = {
    "--learning-rate": "--lr",
    "--batch-size": "--micro-batch-size",
    "--per-device-train-batch-size": "--micro-batch-size",
    "--output-dir": "--out",
    "--max-steps": "--steps",
    "--data-path": "--data",
}
Groups = dict[str, list[str]]  # a heading of --help, and the fields under it


def _unchecked_field(name: str, info: FieldInfo, may_be_saved: bool) -> tuple[str, Any, Any]:
    """The field for a dataclass that checks nothing. With the model itself, tyro would stop at the first bad value."""
    default: Any = dataclasses.MISSING if info.is_required() else info.get_default(call_default_factory=True)
    kind = info.rebuild_annotation()
    # Where None stands for a default that depends on other things, the description says which.
    hint = "" if default in (None, False, []) else None
    marks: list[Any] = [tyro.conf.arg(help=info.description, help_behavior_hint=hint), tyro.conf.DisallowNone]
    if default is False and not may_be_saved:  # a switch that a run remembers needs a way to turn it off
        marks.append(tyro.conf.FlagCreatePairsOff)
    annotation = Annotated[(kind, *marks)]  # type: ignore[valid-type]
    if isinstance(default, list):
        return name, annotation, dataclasses.field(default_factory=default.copy)
    return name, annotation, dataclasses.field(default=default)


def _unchecked_copy(model: type[BaseModel], groups: Groups) -> type:
    """Returns a copy with a nested dataclass for each group.

    Other fields are in this order: required, the model's own, its bases'.
    """

    def fields(names: Iterable[str]) -> list[tuple[str, Any, Any]]:
        return [_unchecked_field(name, model.model_fields[name], "settings" in model.model_fields) for name in names]

    grouped = {name for names in groups.values() for name in names}
    declared = [name for base in model.__mro__ for name in inspect.get_annotations(base) if name in model.model_fields]
    others = [name for name in dict.fromkeys(declared) if name not in grouped]
    others.sort(key=lambda name: not model.model_fields[name].is_required())
    members: list[Any] = fields(others)
    for title, names in groups.items():
        group = dataclasses.make_dataclass(title, fields(names), kw_only=True, namespace={"__doc__": " "})
        members.append((title, tyro.conf.OmitArgPrefixes[group]))  # type: ignore[misc, valid-type]
    return dataclasses.make_dataclass(model.__name__, members, kw_only=True, namespace={"__doc__": model.__doc__})


def parse(
    model: type[Model], command: str, arguments: list[str], groups: Groups | None = None, description: str | None = None
) -> Model:
    """`groups` and `description` shape --help, which shows only the first group. Bad flags raise `InputError`."""
    groups = groups or {}
    if "--help-all" in _flags_in(arguments):
        arguments = ["--help"]
    elif groups and {"-h", "--help"} & set(arguments):
        title, names = next(iter(groups.items()))
        shown = {name: info for name, info in model.model_fields.items() if name in names or info.is_required()}
        fields: Any = {name: (info.annotation, info) for name, info in shown.items()}
        model, groups = create_model(model.__name__, __doc__=model.__doc__, **fields), {title: names}
        description = f"{description or model.__doc__}\n--help-all lists the other flags."
    complaint = io.StringIO()
    try:
        with redirect_stderr(complaint):
            parsed: Any = tyro.cli(
                _unchecked_copy(model, groups), prog=f"minimind-ds {command}", description=description, args=arguments
            )
    except SystemExit as end:
        if not end.code:
            raise
        _refuse_unknown_flag(model, arguments)
        message = _unboxed(complaint.getvalue())
        if stray := re.search("Unrecognized options: (.*)", message):
            message = f"{stray[1]} belongs to no flag. {_advice_on_stray_words(model, stray[1])}."
        raise InputError(message) from None
    values = {name: value for name, value in vars(parsed).items() if name not in groups}
    for title in groups:
        values |= vars(getattr(parsed, title))
    if "settings" in model.model_fields:  # a default must not beat a saved flag
        typed = set(_flags_in(arguments))
        values = {name: value for name, value in values.items() if typed & {_flag_of(name), flag_name(f"no_{name}")}}
    return validated(model, values)


def _flag_of(field: str) -> str:
    return "--json" if field == "as_json" else flag_name(field)


def _flags_in(arguments: list[str]) -> list[str]:
    return [word.partition("=")[0].replace("_", "-") for word in arguments if word.startswith("--")]


def _refuse_unknown_flag(model: type[BaseModel], arguments: list[str]) -> None:
    known = [_flag_of(name) for name in model.model_fields]
    known += [
        flag_name(f"no_{name}") for name, info in model.model_fields.items() if info.annotation in (bool, bool | None)
    ]
    for flag in _flags_in(arguments):
        if flag not in known:
            hint = f"; did you mean {OTHER_NAMES[flag]}?" if OTHER_NAMES.get(flag) in known else suggestion(flag, known)
            raise InputError(f"there is no flag {flag}{hint or '; --help-all lists them'}")


def _advice_on_stray_words(model: type[BaseModel], words: str) -> str:
    if words.lower() in ("true", "false", "yes", "no", "0", "1"):
        return "A switch takes no value: give it alone, leave it out, or give its --no- form"
    return "A prompt goes after --prompt" if "prompt" in model.model_fields else "--help lists the flags"


def _unboxed(panel: str) -> str:
    lines = (re.sub(r"\x1b\[[\d;]*m|[\u2500-\u257f]", "", line).strip() for line in panel.splitlines())
    # What stands between these two headings is tyro's account of our type annotations.
    return re.sub(r"Got errors:.*Argument helptext:\s*", "", "\n  ".join(filter(None, lines)), flags=re.DOTALL)
