"""Find and read a DeepSpeed JSON file."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import hjson

from minimind_ds.errors import InputError

MAX_FILE_BYTES = 100_000
# JSON has no comments, so people write them as keys.
COMMENT_KEY = re.compile(r"(_|//|#|\$).*|comments?|description|notes?", re.IGNORECASE)


@dataclass(frozen=True)
class DeepSpeedFile:
    """A parsed DeepSpeed config."""

    path: Path
    # Keys set to "auto" or null are left out: both hand the choice to us.
    values: dict[str, Any]
    as_written: dict[str, Any]
    duplicate_keys: list[str]

    @classmethod
    def of(cls, path: Path, as_written: dict[str, Any]) -> DeepSpeedFile:
        """With the content that a run has stored."""
        return cls(path, _stated(as_written), as_written, [])

    def get(self, dotted_key: str, default: Any = None) -> Any:
        """The value at a key such as "fp16.enabled"."""
        value: Any = self.values
        for key in dotted_key.split("."):
            if not isinstance(value, dict) or key not in value:
                return default
            value = value[key]
        return value

    def says_auto(self, dotted_key: str) -> bool:
        """Whether the key is there, and is "auto"."""
        return bool(replace(self, values=self.as_written).get(dotted_key) == "auto")

    @property
    def stage(self) -> int:
        """The ZeRO stage as written; 0 if there is none."""
        return int(self.get("zero_optimization.stage", 0))

    @property
    def offloads_optimizer(self) -> bool:
        """Whether the optimizer's state is kept in host memory."""
        device = self.get("zero_optimization.offload_optimizer.device")
        return device == "cpu" or self.get("zero_optimization.cpu_offload") is True


def shipped_folder() -> Path:
    """Where our own configs are: in the installed package, or in the checkout."""
    package = Path(__file__).parent.parent
    in_wheel = package / "ds_configs"
    return in_wheel if in_wheel.is_dir() else package.parent / "ds_configs"


def find(name: str) -> Path:
    """A path, or the bare name of a shipped config. A path that is missing may have held other settings."""
    path = Path(name).expanduser()
    if path.exists():
        return path
    shipped = {file.name: file for file in sorted(shipped_folder().glob("*.json"))}
    if name == path.name and (file := shipped.get(path.stem + (path.suffix or ".json"))):
        return file
    raise InputError(f"no DeepSpeed config at {name}. The shipped ones go by their bare names: {', '.join(shipped)}")


def load(name: str) -> DeepSpeedFile:
    """Parse the file as DeepSpeed does. `lint` checks what it says."""
    path = find(name)
    duplicates: list[str] = []

    def section(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if COMMENT_KEY.fullmatch(key):
                continue
            if key in values:
                duplicates.append(key)
            # DeepSpeed takes any string for true. So "false" is left as it is, for the lint to refuse.
            values[key] = True if value in ("true", "True") else value
        if values.get("stage") == "auto":
            values["stage"] = 2
        return values

    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is over {MAX_FILE_BYTES:,} bytes, too large for a DeepSpeed config")
        raw = path.read_bytes()
        text = raw.decode(json.detect_encoding(raw))
        values = hjson.loads(text, object_pairs_hook=section)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, IndexError, OverflowError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(values, dict) or not values:
        raise InputError(f"{path} must hold a JSON object with DeepSpeed settings")
    return DeepSpeedFile(path, _stated(values), values, duplicates)


def _stated(values: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _stated(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if value not in ("auto", None)
    }
