"""Flags from a TOML, YAML or JSON file."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import hjson
import tomli
import yaml
from pydantic.fields import FieldInfo

from minimind_ds.errors import InputError, suggestion

MAX_FILE_BYTES = 1_000_000
Flags = dict[str, Any]


def read_flags(path: Path, known: Mapping[str, FieldInfo]) -> Flags:
    """`known` are all the settings, by name."""
    pairs = [(str(key).lstrip("-").replace("-", "_"), value) for key, value in _read_pairs(path)]
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise InputError(f"{path}: {name} is given twice; keep one")
    for name, value in pairs:
        if name not in known or name == "settings":
            raise InputError(f"{path}: there is no setting {name}{suggestion(name, set(known) - {'settings'})}")
        if any(isinstance(item, dict | list) for item in (value if type(value) is list else [value])):
            raise InputError(f"{path}: {name} must be one value, or a list of them")
        is_switch = known[name].annotation in (bool, bool | None)
        if (isinstance(value, bool) or str(value).lower() in ("true", "false", "yes")) and not is_switch:
            raise InputError(f"{path}: {name} takes a value, not true or false")
    return {name: value for name, value in pairs if value is not None}


class _Pairs(list[tuple[Any, Any]]):
    """A mapping in which a key that is given twice still shows."""


class _YamlLoader(yaml.BaseLoader):
    """Leaves each value as text, to be read as a flag's is. To YAML itself 010 is eight, and 1:30 is ninety."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        return _Pairs(self.construct_pairs(node, True))

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if "python/" in node.tag:
            raise yaml.YAMLError(f"the tag {node.tag} asks for a Python object")
        return super().construct_object(node, deep)

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value in ("", "~", "null", "Null", "NULL") else node.value


PARSERS = {
    ".toml": lambda text: _Pairs(tomli.loads(text).items()),
    ".json": lambda text: hjson.loads(text, object_pairs_hook=_Pairs),
    **dict.fromkeys((".yaml", ".yml"), lambda text: yaml.load(text, _YamlLoader)),
}


def _read_pairs(path: Path) -> _Pairs:
    suffix = path.suffix.lower()
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is over {MAX_FILE_BYTES:,} bytes, too large for a settings file")
        if suffix not in PARSERS:
            raise InputError(f"--settings {path} must be a run folder, or end in one of {', '.join(PARSERS)}")
        raw = path.read_bytes()
        pairs = PARSERS[suffix](raw.decode(json.detect_encoding(raw)))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, IndexError, OverflowError, RecursionError, yaml.YAMLError) as error:
        raise InputError(f"{path} is not valid {suffix[1:].upper()}: {error}") from None
    if not isinstance(pairs, _Pairs) or not pairs:
        raise InputError(f"{path} must hold the names of flags with their values, such as data and tokens")
    return pairs
