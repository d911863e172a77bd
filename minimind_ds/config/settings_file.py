"""Flags from a TOML, YAML or JSON file, or from the run.json of a run folder."""

from __future__ import annotations

import glob
import json
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import hjson
import tomli
import yaml
from pydantic.fields import FieldInfo

from minimind_ds.errors import InputError, suggestion
from minimind_ds.run_files import RUN, read_run

MAX_FILE_BYTES = 1_000_000
Flags = dict[str, Any]
# They belong to one call, and no later one wants them.
OF_ONE_CALL = ("settings", "out", "resume", "stop_after", "time_limit")
# run.json has the values that a machine made of these. Another machine should choose again, unless they were given.
OF_ONE_MACHINE = ("micro_batch_size", "precision", "compile", "gradient_checkpointing")
MAY_BE_PATHS = ("data", "valid", "deepspeed_config", "model", "init_from", "tokenizer", "cache_dir", "teacher")


def read_flags(path: Path, known: Mapping[str, FieldInfo]) -> Flags:
    """From a settings file or a run folder. `known` are all the settings, by name."""
    path = path.expanduser()
    if path.is_dir() or path.name == RUN:
        flags = flags_of_run(path if path.is_dir() else path.parent, known)
        flags.pop("cache_dir", None)  # the run may be from another machine
        return flags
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


def flags_of_run(folder: Path, known: Collection[str]) -> Flags:
    """Those that give the run's steps again, on any machine."""
    run = read_run(folder)
    if "settings" not in run:
        raise InputError(f"the run in {folder} ended before it recorded its settings. Give its whole command again.")
    # The first release had only one recipe, and did not record it.
    settled = {"recipe_version": 1} | run["settings"]
    flags = {name: value for name, value in settled.items() if name in known and name not in OF_ONE_CALL}
    flags |= {"steps": None, "epochs": None, "tokens": None, settled["length_unit"]: settled["length"]}
    flags["accumulation_steps"] = None  # tokens_per_step stands for it
    if settled.get("muon_lr"):
        flags["lr"] = None  # the JSON has both rates, and --lr would replace Muon's
    if "flags" in run:
        flags |= {name: run["flags"].get(name) for name in OF_ONE_MACHINE}
    elif flags["precision"] == "bf16-weights":  # only a JSON can ask for that
        flags["precision"] = None
    for name in MAY_BE_PATHS:
        is_preset = name == "model" and not _is_config(Path(run.get("directory", ""), flags.get(name) or ""))
        if flags.get(name) and "directory" in run and not is_preset:
            flags[name] = _seen_from(Path(run["directory"]), flags[name])
    for name in ("reward", "tools"):
        if "directory" in run and flags.get(name):
            directory = Path(run["directory"])
            flags[name] = [str(directory / one) if _has_file(directory, one) else one for one in flags[name]]
    return {name: value for name, value in flags.items() if value is not None}


def _is_config(path: Path) -> bool:
    return path.is_file() or (path / "config.json").is_file()


def _has_file(directory: Path, name: str) -> bool:
    """A user's own reward or tool is FILE.py:FUNCTION, or FILE.py."""
    return (directory / (name if name.endswith(".py") else name.rpartition(":")[0])).is_file()


def _seen_from(directory: Path, name: Any) -> Any:
    """A relative path means what it meant where the run was started, if it is still there."""
    if isinstance(name, list):
        return [_seen_from(directory, one) for one in name]
    is_there = (directory / name).exists() or glob.glob(name, root_dir=directory, recursive=True)
    return str(directory / name) if is_there and directory != Path.cwd() else name
