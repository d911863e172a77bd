"""The shapes that --model knows by name."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path

from minimind_ds import hub
from minimind_ds.errors import InputError
from minimind_ds.model.hf_config import read_initializer_range, read_shape
from minimind_ds.model.shape import GRANITE_MOE, Experts, ModelShape
from minimind_ds.paths import is_in_bucket

PRESETS = {
    "26m": ModelShape(512, 8, 8, 2, 64, 1408),
    "64m": ModelShape(768, 8, 8, 4, 96, 2432, architecture="qwen3", eps=1e-6),
    "104m": ModelShape(768, 16, 8, 2, 96, 2048),
    "145m-moe": ModelShape(640, 8, 8, 2, 80, 1728, architecture=GRANITE_MOE, experts=Experts(4, 2, shared_size=1728)),
    "198m-moe": ModelShape(768, 8, 8, 4, 96, 2432, architecture="qwen3_moe", eps=1e-6, experts=Experts(4, 1)),
    "demo": ModelShape(128, 4, 2, 1, 64, 384, vocab_size=2048),
    "tiny": ModelShape(32, 2, 4, 2, 8, 64, vocab_size=512),
    "tiny-moe": ModelShape(
        32, 2, 4, 2, 8, 64, architecture="qwen3_moe", eps=1e-6, vocab_size=512, experts=Experts(4, 1)
    ),
}
DEFAULT_PRESET = "26m"


def named_shape(name: str) -> ModelShape:
    """A preset, a config.json, or its folder."""
    return PRESETS.get(name.lower()) or read_shape(_config_file(name))


def resized(shape: ModelShape, hidden_size: int | None, layers: int | None) -> ModelShape:
    """As in MiniMind, the number of heads stays, and the feed-forward width is rounded up to a multiple of 64."""
    shape = replace(shape, layers=layers or shape.layers)
    if hidden_size in (None, shape.hidden_size):
        return shape
    assert hidden_size is not None
    if hidden_size % (2 * shape.heads):
        raise InputError(
            f"--hidden-size {hidden_size} must be a multiple of {2 * shape.heads}, for {shape.heads} heads"
        )
    width = hidden_size * math.pi if shape.qk_norm else hidden_size * 8 // 3  # minimind-3's rule, and MiniMind2's
    width = 64 * math.ceil(width / 64)
    experts = shape.experts and replace(shape.experts, shared_size=width if shape.experts.shared_size else 0)
    sizes = {"hidden_size": hidden_size, "head_dim": hidden_size // shape.heads, "intermediate_size": width}
    return replace(shape, experts=experts, **sizes)  # type: ignore[arg-type]


def initializer_range_of(name: str) -> float | None:
    """What that config.json states for a new model's weights. It is refused if it has a key that would be ignored."""
    return None if name.lower() in PRESETS else read_initializer_range(_config_file(name))


def _config_file(name: str) -> Path:
    path = hub.locate(name, ["config.json"]) if is_in_bucket(name) else Path(name).expanduser()
    if not path.exists():
        raise InputError(f"--model {name} is neither a config.json nor a preset ({', '.join(PRESETS)})")
    return path / "config.json" if path.is_dir() else path
