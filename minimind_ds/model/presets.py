"""A model's shape: the presets, and their translation to and from a Hugging Face config.json."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from minimind_ds.config.lora import Lora
from minimind_ds.errors import InputError
from minimind_ds.files import read_json


@dataclass(frozen=True)
class Architecture:
    """A family of models, as transformers and llama.cpp know it."""

    transformers_class: str
    gguf_name: str
    qk_norm: bool  # whether queries and keys are normalised for each head
    gguf_interleaves_rope: bool  # whether llama.cpp rotates neighbouring pairs, and not a head's two halves
    default_head_dim: int | None = None  # where config.json gives none; None is the hidden size over the heads


# By config.json's model_type.
ARCHITECTURES = {
    "llama": Architecture("LlamaForCausalLM", "llama", qk_norm=False, gguf_interleaves_rope=True),
    "qwen3": Architecture("Qwen3ForCausalLM", "qwen3", qk_norm=True, gguf_interleaves_rope=False, default_head_dim=128),
}


@dataclass(frozen=True)
class ModelShape:
    """All that decides what a model computes, but for its weights."""

    hidden_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate_size: int
    architecture: str = "llama"  # a key of ARCHITECTURES
    eps: float = 1e-5
    vocab_size: int = 6400
    rope_theta: float = 1e6
    tied_embeddings: bool = True
    max_positions: int = 32768

    @property
    def qk_norm(self) -> bool:
        return ARCHITECTURES[self.architecture].qk_norm

    @property
    def block_matrix_parameters(self) -> int:
        """In one block's matrices."""
        return self.hidden_size * (2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.intermediate_size)

    @property
    def parameters(self) -> int:
        """In all, with tied embeddings counted once."""
        block = self.block_matrix_parameters + 2 * self.hidden_size
        if self.qk_norm:
            block += 2 * self.head_dim
        embeddings = self.vocab_size * self.hidden_size * (1 if self.tied_embeddings else 2)
        return self.layers * block + embeddings + self.hidden_size

    def adapter_parameters(self, lora: Lora) -> int:
        """In all of the model's adapters."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        # Each projection has the hidden size on one side, and this on the other.
        widths = {"q_proj": queries, "k_proj": keys, "v_proj": keys, "o_proj": queries}
        sides = sum(self.hidden_size + widths.get(name, self.intermediate_size) for name in lora.targets)
        return self.layers * lora.rank * sides

    @property
    def cache_bytes_per_token(self) -> int:
        """Of keys and values while generating, in fp32."""
        return 2 * self.layers * self.kv_heads * self.head_dim * 4

    def flops_per_token(self, context: float) -> float:
        """Forward and backward matmuls, for a token that attends to `context` positions."""
        weights = self.layers * self.block_matrix_parameters + self.vocab_size * self.hidden_size
        return 6 * weights + 12 * self.layers * self.heads * self.head_dim * context

    def with_vocabulary(self, tokens: int) -> ModelShape:
        """Grown, if need be, to hold a tokenizer of that many tokens."""
        return replace(self, vocab_size=max(self.vocab_size, tokens))

    def to_dict(self) -> dict[str, Any]:
        """As run.json and checkpoints hold it."""
        return asdict(self) | {"qk_norm": self.qk_norm}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> ModelShape:
        """The first releases named no architecture. They had two, which `qk_norm` tells apart."""
        values = dict(saved)
        has_qk_norm = values.pop("qk_norm")
        values.setdefault("architecture", "qwen3" if has_qk_norm else "llama")
        return cls(**values)

    def to_config(self) -> dict[str, Any]:
        """As a Hugging Face config.json."""
        return {
            "architectures": [ARCHITECTURES[self.architecture].transformers_class],
            "model_type": self.architecture,
            **{theirs: getattr(self, ours) for ours, theirs in CONFIG_KEYS.items()},
            "hidden_act": "silu",
            "attention_bias": False,
        }


CONFIG_KEYS = {
    "hidden_size": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "intermediate_size": "intermediate_size",
    "eps": "rms_norm_eps",
    "vocab_size": "vocab_size",
    "rope_theta": "rope_theta",
    "tied_embeddings": "tie_word_embeddings",
    "max_positions": "max_position_embeddings",
}
PRESETS = {
    "26m": ModelShape(512, 8, 8, 2, 64, 1408),
    "64m": ModelShape(768, 8, 8, 4, 96, 2432, architecture="qwen3", eps=1e-6),
    "104m": ModelShape(768, 16, 8, 2, 96, 2048),
    "demo": ModelShape(128, 4, 2, 1, 64, 384, vocab_size=2048),
    "tiny": ModelShape(32, 2, 4, 2, 8, 64, vocab_size=512),
}
DEFAULT_PRESET = "26m"
# The only value of each key that this transformer computes.
REQUIRED_VALUES = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1.0,
    "quantization_config": None,
    "rope_type": "default",
}


def named_shape(name: str) -> ModelShape:
    """A preset, a config.json, or its folder."""
    if name.lower() in PRESETS:
        return PRESETS[name.lower()]
    path = Path(name).expanduser()
    if not path.exists():
        raise InputError(f"--model {name} is neither a config.json nor a preset ({', '.join(PRESETS)})")
    return read_shape(path / "config.json" if path.is_dir() else path)


def read_shape(path: Path) -> ModelShape:
    """From a Hugging Face config.json. What we cannot compute exactly is refused by name."""
    config = {key: value for key, value in read_json(path).items() if value is not None}
    family = config.get("model_type", "llama")
    if not isinstance(family, str) or family not in ARCHITECTURES:
        raise InputError(f"{path}: model_type {family} is not supported; only {' and '.join(ARCHITECTURES)} are")
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    config |= {"rope_type": rope.get("type", "default"), **rope}
    if refused := [f"{key}={config[key]}" for key, ours in REQUIRED_VALUES.items() if config.get(key, ours) != ours]:
        raise InputError(f"{path}: {', '.join(refused)} cannot be computed exactly here")
    # These defaults are transformers', so that a sparse file means the same to both.
    values: dict[str, Any] = {"eps": 1e-6, "rope_theta": 1e4, "tied_embeddings": False, "max_positions": 2048}
    values |= {ours: config[theirs] for ours, theirs in CONFIG_KEYS.items() if theirs in config}
    for ours, theirs in CONFIG_KEYS.items():
        if ours == "kv_heads":
            values.setdefault(ours, values["heads"])
        elif ours == "head_dim":
            values.setdefault(ours, ARCHITECTURES[family].default_head_dim or values["hidden_size"] // values["heads"])
        kinds = (int, float) if ours in ("eps", "rope_theta") else int
        if ours != "tied_embeddings" and not (isinstance(values.get(ours), kinds) and values[ours] > 0):
            raise InputError(f"{path}: {theirs} must be a positive number, not {values.get(ours)!r}")
    if values["heads"] % values["kv_heads"] or values["head_dim"] % 2:
        raise InputError(f"{path}: num_key_value_heads must divide num_attention_heads, and head_dim must be even")
    return ModelShape(architecture=family, **values)
