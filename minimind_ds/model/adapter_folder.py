"""LoRA adapters on disk, in PEFT's layout."""

from __future__ import annotations

import math
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file

from minimind_ds.config.lora import Lora
from minimind_ds.errors import InputError
from minimind_ds.files import read_json
from minimind_ds.model.adapters import A, B, merged
from minimind_ds.model.layers import HEAD, Weights

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."
# With any of these set, PEFT computes something other than W + scale B A.
VARIANTS = (
    *("use_dora", "use_qalora", "lora_bias", "fan_in_fan_out", "rank_pattern", "alpha_pattern", "modules_to_save"),
    *("layer_replication", "trainable_token_indices", "target_parameters", "alora_invocation_tokens"),
)
# The other ways to start an adapter change the base's weights too.
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def peft_config(lora: Lora, base: str) -> dict[str, object]:
    """adapter_config.json."""
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": list(lora.targets),
    }


def read_scale(folder: Path) -> float:
    """What B A is multiplied by. What we cannot compute exactly is refused by name."""
    path = folder / ADAPTER_CONFIG
    config = read_json(path)
    refused = [key for key in VARIANTS if config.get(key)]
    for key, plain in (("peft_type", ("LORA",)), ("bias", ("none",)), ("init_lora_weights", PLAIN_STARTS)):
        if config.get(key, plain[0]) not in plain:
            refused.append(f"{key}={config[key]}")
    if refused:
        raise InputError(f"{path}: {', '.join(refused)} is not plain LoRA. Merge the adapter with PEFT, and name that.")
    rank, alpha = config.get("r"), config.get("lora_alpha")
    if not isinstance(rank, int) or rank < 1 or not isinstance(alpha, int | float):
        raise InputError(f"{path}: r and lora_alpha must be positive numbers")
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def read_adapters(folder: Path) -> Weights:
    """Under the names that our model gives them."""
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise InputError(f"{folder} holds no {ADAPTER_WEIGHTS}. Save the adapter again with safetensors.")
    try:
        return {name.removeprefix(PREFIX): tensor for name, tensor in load_file(folder / ADAPTER_WEIGHTS).items()}
    except SafetensorError as error:
        raise InputError(f"the adapter in {folder} is damaged or cut off ({error})") from None


def with_adapters_of(folder: Path, base: Weights) -> Weights:
    """`base`, with the folder's adapters merged into it."""
    adapters = read_adapters(folder)
    if HEAD in base:  # a head of its own is a projection like any other. PEFT saves its frozen weight too.
        adapters.pop("lm_head.base_layer.weight", None)
    unmergeable = ["embed_tokens"] if HEAD in base else ["embed_tokens", "lm_head"]
    if on_vocabulary := sorted({part for name in adapters for part in unmergeable if part in name}):
        raise InputError(
            f"the adapter in {folder} changes {' and '.join(on_vocabulary)}, which is the embedding or tied to it. We "
            "cannot merge that. Merge it with PEFT's merge_and_unload, and name the result."
        )
    for name in adapters:
        projection = name.removesuffix(A).removesuffix(B)
        down, up, weight = adapters.get(projection + A), adapters.get(projection + B), base.get(f"{projection}weight")
        if down is None or up is None or weight is None or (len(up), down.shape[-1]) != weight.shape:
            raise InputError(f"the adapter in {folder} does not fit its base model: see {name}")
    return merged(base | adapters, read_scale(folder))
