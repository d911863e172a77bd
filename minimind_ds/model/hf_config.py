"""A model's shape to and from a Hugging Face config.json. What we cannot compute exactly is refused by name."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from minimind_ds.errors import InputError, suggestion
from minimind_ds.files import read_json
from minimind_ds.model.layers import Weights
from minimind_ds.model.shape import ARCHITECTURES, GRANITE_MOE, Experts, ModelCode, ModelShape, RopeScaling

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
# The only value of each key that this transformer computes.
REQUIRED_VALUES = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1.0,
    "quantization_config": None,
    "mscale": None,
    "mscale_all_dim": None,
    "truncate": True,
}
REQUIRED_WITH_EXPERTS: dict[str, dict[str, Any]] = {
    "qwen3_moe": {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []},
    GRANITE_MOE: {"embedding_multiplier": 1.0, "residual_multiplier": 1.0, "logits_scaling": 1.0},
}
ROPE_KEYS = {
    "linear": ("factor",),
    "llama3": ("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "original_max_position_embeddings", "attention_factor", "beta_fast", "beta_slow"),
}
# Keys that say nothing of how a model computes or trains, and whole families of such keys.
DESCRIPTIVE_KEYS = re.compile(
    r"architectures|model_type|(torch_)?dtype|use_cache|pretraining_tp|minimind_ds|is_llama_config|max_window_layers"
    r"|output_\w+|return_dict|\w+_token_id|\w+_version|transformers\.js_config|unsloth_\w+|_.*"
)
KEYS_THAT_ARE_READ = {*CONFIG_KEYS.values(), *REQUIRED_VALUES, "rope_scaling", "rope_parameters", "initializer_range"}
EXPERT_KEYS = {"num_experts", "num_local_experts", "num_experts_per_tok"}
KEYS_OF_FAMILY = {
    "qwen2": {"sliding_window"},  # which use_sliding_window turns off
    "qwen3": {"sliding_window"},
    "qwen3_moe": {*EXPERT_KEYS, *REQUIRED_WITH_EXPERTS["qwen3_moe"], "moe_intermediate_size", "sliding_window"},
    GRANITE_MOE: {
        *EXPERT_KEYS,
        *REQUIRED_WITH_EXPERTS[GRANITE_MOE],
        "shared_intermediate_size",
        "attention_multiplier",
    },
}
# transformers writes these into every config. With these values they ask for nothing.
IDLE_VALUES = {"attention_dropout": 0, "router_aux_loss_coef": 0.001, "use_mrope": False}
Config = dict[str, Any]
# transformers' Auto classes stop at this model type. A class that is named outright stops at the activation.
CHANGED = {"architectures": ["ChangedByModelCode"], "model_type": "changed_by_model_code", "hidden_act": "model_code"}


def to_config(shape: ModelShape) -> Config:
    """The content of config.json."""
    if shape.code:
        return to_config(shape.unchanged) | CHANGED | {"model_code": asdict(shape.code), "family": shape.architecture}
    config = {
        "architectures": [ARCHITECTURES[shape.architecture].transformers_class],
        "model_type": shape.architecture,
        **{theirs: getattr(shape, ours) for ours, theirs in CONFIG_KEYS.items()},
        "hidden_act": "silu",
        "attention_bias": False,
    }
    if scaling := shape.rope_scaling:
        config["rope_scaling"] = {key: getattr(scaling, key) for key in ("rope_type", *ROPE_KEYS[scaling.rope_type])}
    if experts := shape.experts:
        config |= {"num_experts_per_tok": experts.active, **REQUIRED_WITH_EXPERTS[shape.architecture]}
        if shape.architecture == GRANITE_MOE:
            config |= {"num_local_experts": experts.count, "shared_intermediate_size": experts.shared_size}
            config["attention_multiplier"] = shape.head_dim**-0.5
        else:
            config |= {"num_experts": experts.count, "moe_intermediate_size": shape.intermediate_size}
    return config


def read_shape(path: Path) -> ModelShape:
    """Where the file leaves a key out, it means what it means to transformers."""
    config = {key: value for key, value in read_json(path).items() if value is not None}
    if config.get("model_type") != CHANGED["model_type"]:
        return _unchanged_shape(config, path)
    try:
        code = ModelCode(**config["model_code"])
        config |= {"model_type": config["family"], "hidden_act": REQUIRED_VALUES["hidden_act"]}
    except (KeyError, TypeError):
        raise InputError(f"{path}: its keys model_code and family are damaged") from None
    return replace(_unchanged_shape(config, path), code=code)


def _unchanged_shape(config: Config, path: Path) -> ModelShape:
    family = config.get("model_type", "llama")
    if not isinstance(family, str) or family not in ARCHITECTURES:
        raise InputError(f"{path}: model_type {family} is not supported; only {', '.join(ARCHITECTURES)} are")
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise InputError(f"{path}: rope_scaling must be an object, not {rope!r}")
    config |= {"rope_type": rope.get("type", "default")} | {
        key: value for key, value in rope.items() if value is not None
    }
    _require_values(config, REQUIRED_VALUES, path)
    shape = replace(_dense_shape(config, family, path), rope_scaling=_rope_scaling(config, path))
    return _with_experts(shape, config, path) if ARCHITECTURES[family].has_experts else shape


def read_initializer_range(path: Path) -> float | None:
    """For a model that is to be trained from this config, which is refused if any of its keys would have no effect."""
    config = {key: value for key, value in read_json(path).items() if value is not None}
    known = KEYS_THAT_ARE_READ | KEYS_OF_FAMILY.get(config.get("model_type", "llama"), set())
    for key, value in config.items():
        is_idle = value == IDLE_VALUES.get(key) or (key == "layer_types" and set(value) == {"full_attention"})
        if key not in known and not is_idle and not DESCRIPTIVE_KEYS.fullmatch(key):
            hint = "; --dropout acts on the layers' outputs" if "drop" in key else suggestion(key, known)
            raise InputError(f"{path}: {key}={value} would have no effect on this model, so remove it{hint}")
    return _positive(config, "initializer_range", path, whole=False) if "initializer_range" in config else None


def _require_values(config: Config, required: Config, path: Path) -> None:
    if refused := [f"{key}={config[key]}" for key, ours in required.items() if config.get(key, ours) != ours]:
        raise InputError(f"{path}: {', '.join(refused)} cannot be computed exactly here")


def _positive(config: Config, key: str, path: Path, whole: bool = True) -> Any:
    value = config.get(key)
    if not isinstance(value, int if whole else (int, float)) or not value > 0:
        raise InputError(f"{path}: {key} must be a positive number, not {value!r}")
    return value


def _dense_shape(config: Config, family: str, path: Path) -> ModelShape:
    heads, hidden_size = (_positive(config, key, path) for key in ("num_attention_heads", "hidden_size"))
    config = {
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "max_position_embeddings": 2048,
        "num_key_value_heads": heads,
        "head_dim": ARCHITECTURES[family].default_head_dim or hidden_size // heads,
    } | config
    values = {
        ours: _positive(config, theirs, path, whole=ours not in ("eps", "rope_theta"))
        for ours, theirs in CONFIG_KEYS.items()
        if ours != "tied_embeddings"
    }
    if heads % values["kv_heads"] or values["head_dim"] % 2:
        raise InputError(f"{path}: num_key_value_heads must divide num_attention_heads, and head_dim must be even")
    return ModelShape(architecture=family, tied_embeddings=config.get("tie_word_embeddings", False), **values)


def _rope_scaling(config: Config, path: Path) -> RopeScaling | None:
    kind = config["rope_type"]
    if kind == "default":
        return None
    if not isinstance(kind, str) or kind not in ROPE_KEYS:
        raise InputError(f"{path}: rope_type={kind} cannot be computed exactly here; only {', '.join(ROPE_KEYS)} can")
    config = {
        "original_max_position_embeddings": config.get("max_position_embeddings"),
        "attention_factor": usual_attention_factor(_positive(config, "factor", path, whole=False)),
        "beta_fast": RopeScaling.beta_fast,
        "beta_slow": RopeScaling.beta_slow,
    } | config
    values = {key: _positive(config, key, path, whole=False) for key in ROPE_KEYS[kind]}
    return RopeScaling(config["rope_type"], **values)


def usual_attention_factor(factor: float) -> float:
    """What YaRN's paper multiplies queries and keys by."""
    return 0.1 * math.log(max(1.0, factor)) + 1


def _with_experts(shape: ModelShape, config: Config, path: Path) -> ModelShape:
    config = {
        "norm_topk_prob": False,
        "attention_multiplier": 1.0,
        "num_local_experts": config.get("num_experts"),
    } | config
    _require_values(config, REQUIRED_WITH_EXPERTS[shape.architecture], path)
    count, active = (_positive(config, key, path) for key in ("num_local_experts", "num_experts_per_tok"))
    if active > count:
        raise InputError(f"{path}: num_experts_per_tok is {active}, of only {count} experts")
    if shape.architecture != GRANITE_MOE:
        width = _positive(config, "moe_intermediate_size", path)
        return replace(shape, intermediate_size=width, experts=Experts(count, active))
    if not math.isclose(_positive(config, "attention_multiplier", path, whole=False), shape.head_dim**-0.5):
        raise InputError(f"{path}: attention_multiplier must be head_dim^-0.5 to be computed exactly here")
    return replace(shape, experts=Experts(count, active, _positive(config, "shared_intermediate_size", path)))


# One tensor on disk: its name; for each expert, our matrices that lie one below the other; whether experts are stacked.
Entry = tuple[str, list[list[str]], bool]


def _entries(shape: ModelShape) -> Iterator[Entry]:
    if shape.architecture != GRANITE_MOE or shape.experts is None or shape.code:
        return
    for layer in (f"model.layers.{number}" for number in range(shape.layers)):
        yield f"{layer}.block_sparse_moe.router.layer.weight", [[f"{layer}.mlp.gate.weight"]], False
        for side, projections in (("input", ("gate", "up")), ("output", ("down",))):
            shared = [f"{layer}.mlp.shared_experts.0.{name}_proj.weight" for name in projections]
            routed = [
                [f"{layer}.mlp.experts.{expert}.{name}_proj.weight" for name in projections]
                for expert in range(shape.experts.count)
            ]
            yield f"{layer}.shared_mlp.{side}_linear.weight", [shared], False
            yield f"{layer}.block_sparse_moe.{side}_linear.weight", routed, True


def to_disk(weights: Weights, shape: ModelShape) -> Weights:
    """Returns the tensors as transformers' class for `shape` reads them."""
    weights = dict(weights)
    for name, experts, is_stacked in _entries(shape):
        joined = [torch.cat([weights.pop(part) for part in parts]) for parts in experts]
        weights[name] = torch.stack(joined) if is_stacked else joined[0]
    return weights


def from_disk(weights: Weights, shape: ModelShape) -> Weights:
    """The reverse. What does not fit is left as it is, for the caller to name."""
    weights = dict(weights)
    for name, experts, is_stacked in _entries(shape):
        if name in weights and (not is_stacked or len(weights[name]) == len(experts)):
            tensor = weights.pop(name)
            for parts, joined in zip(experts, tensor if is_stacked else [tensor], strict=True):
                weights |= {part: matrix.clone() for part, matrix in zip(parts, joined.chunk(len(parts)), strict=False)}
    return weights
