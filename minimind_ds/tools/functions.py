"""Python functions as tools: their JSON schemas, and a call with its result as text. Users' run in a worker."""

from __future__ import annotations

import functools
import inspect
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from minimind_ds.data.read.formats import BadRecord, parse_json
from minimind_ds.terminal import masked, printable
from minimind_ds.worker import CallFailed, awaited, place_of, user_function, user_module

MAX_RESULT_CHARACTERS = 2048
Schema = dict[str, Any]


class Result(NamedTuple):
    """What goes back to the model."""

    text: str
    is_error: bool = False

    @classmethod
    def error(cls, message: str) -> Result:
        return cls(json.dumps({"error": _valid(message[:300])}, ensure_ascii=False), is_error=True)


def _valid(text: str) -> str:
    return text.encode(errors="replace").decode()


def _tidy(schema: Any) -> Any:
    """Without pydantic's titles, which would only cost tokens, and with the type first, as transformers writes it."""
    if isinstance(schema, list):
        return list(map(_tidy, schema))
    if not isinstance(schema, dict):
        return schema
    kept = {key: value for key, value in schema.items() if key != "title" or not isinstance(value, str)}
    first = {"type": None} if isinstance(kept.get("type"), str) else {}
    return first | {key: value if key == "default" else _tidy(value) for key, value in kept.items()}


def _documentation(function: Callable[..., Any]) -> docstring_parser.Docstring:
    return docstring_parser.parse(inspect.getdoc(function) or "", docstring_parser.DocstringStyle.GOOGLE)


@functools.cache
def _arguments_model(function: Callable[..., Any]) -> type[BaseModel]:
    """It gives the schema and converts a call's arguments, so that the two cannot disagree."""
    described, hints = (
        {one.arg_name: one.description for one in _documentation(function).params},
        get_type_hints(function),
    )
    fields: dict[str, Any] = {}
    for number, (argument, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            default = ... if parameter.default is parameter.empty else parameter.default
            # Under an alias, since pydantic keeps some names for itself.
            field = Field(default, alias=argument, description=described.get(argument))
            fields[f"field{number}"] = (hints.get(argument, Any), field)
    config = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
    return create_model("arguments", __config__=config, **fields)


def _converted(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments in the types of the function's hints. Raises `ValidationError`."""
    model = _arguments_model(function)
    try:
        values = model.model_validate(arguments)
    except ValidationError as invalid:  # models often write a list or an object as JSON inside a string
        refused = {str(problem["loc"][0]) for problem in invalid.errors()} & arguments.keys()
        parsed = {name: parse_json(arguments[name]) for name in refused if isinstance(arguments[name], str)}
        values = model.model_validate(
            arguments | {name: one for name, one in parsed.items() if not isinstance(one, BadRecord)}
        )
    return arguments | {str(model.model_fields[name].alias): getattr(values, name) for name in values.model_fields_set}


def schema_of(function: Callable[..., Any], name: str) -> Schema:
    """Builds it from the function's type hints and its Google-style docstring."""
    documentation, model = _documentation(function), _arguments_model(function)
    if not documentation.description:
        raise CallFailed(f"has no docstring in {name}, which must tell the model what the tool does")
    for field in model.model_fields.values():
        if field.alias not in get_type_hints(function):
            raise CallFailed(f"has no type hint for the argument {field.alias} of {name}")
    parts = {"name": name, "description": documentation.description.strip(), "parameters": model.model_json_schema()}
    return {"type": "function", "function": parts | {"parameters": _tidy(parts["parameters"])}}


def schemas_in(path: Path, name: str | None) -> list[Schema]:
    """Returns the schema of that function or else of all public ones that the file defines. It runs in the worker."""
    module = user_module(path)
    defined = [
        own
        for own, value in vars(module).items()
        if inspect.isfunction(inspect.unwrap(value) if callable(value) else value)
        and value.__module__ == module.__name__
        and not own.startswith("_")
    ]
    if not name and not defined:
        raise CallFailed("defines no public function")
    return [schema_of(user_function(path, own), own) for own in ([name] if name else defined)]


def result_of(function: Callable[..., Any], arguments: dict[str, Any]) -> Result:
    """`function` may be async. A `ValueError` is its own message to the model.

    Any other exception may hold an address, a query or a password, so the model learns only its type.
    """
    parameters = inspect.signature(function).parameters
    by_place = [one for one in parameters.values() if one.kind is one.POSITIONAL_ONLY]
    try:
        inspect.signature(function).replace(
            parameters=[one.replace(kind=max(one.kind, one.POSITIONAL_OR_KEYWORD)) for one in parameters.values()]
        ).bind(**arguments)
        named = _converted(function, arguments)
    except TypeError as error:
        return Result.error(str(error))
    except ValidationError as invalid:
        problem = invalid.errors()[0]
        return Result.error(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}")
    try:
        placed = [named.pop(one.name, one.default) for one in by_place]
        value = awaited(function(*placed, **named))
        text = json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, dict | list) else str(value)
    except Exception as error:
        # Libraries have subclasses of ValueError too, such as one for an invalid URL.
        is_own = type(error).__module__ == function.__module__ and isinstance(error, ValueError)
        if (is_own or type(error) is ValueError) and str(error):
            return Result.error(masked(str(error)))
        _tell_user(f"a tool raised {type(error).__name__}{place_of(error)}; the model is told only that type")
        return Result.error(type(error).__name__)
    if len(text) > MAX_RESULT_CHARACTERS:
        return Result.error(f"the result has more than {MAX_RESULT_CHARACTERS} characters")
    return Result(_valid(text))


@functools.cache
def _tell_user(message: str) -> None:
    """Once in each process."""
    print(printable(f"warning: {message}"), file=sys.stderr)


def result_of_user_function(path: Path, name: str, arguments: dict[str, Any]) -> Result:
    """This runs in the worker, and does what `result_of` does for a function in a user's file."""
    return result_of(user_function(path, name), arguments)
