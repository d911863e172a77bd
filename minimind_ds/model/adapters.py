"""LoRA (Hu et al., 2021): a frozen projection W computes W x + (alpha / rank) B A x, and only A and B are trained."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from minimind_ds.config.lora import Lora
from minimind_ds.errors import InputError
from minimind_ds.files import read_json
from minimind_ds.model.layers import EMBEDDING, HEAD, Layer, Linear, Weights

A, B = "lora_A.weight", "lora_B.weight"  # PEFT's names, after a projection's


class _Stack(Layer):
    """Several saved matrices with equally many columns, one below the other."""

    role = "matrices"

    def __init__(self, rows: dict[str, int], columns: int) -> None:
        super().__init__(sum(rows.values()), columns)
        self.rows = rows
        # For `forward`. The names hold the layer's number, so reading them would compile each layer anew.
        self.sizes = list(rows.values())

    def saved_shapes(self, path: str) -> dict[str, torch.Size]:
        return {name: torch.Size([rows, self.weight_shape[1]]) for name, rows in self.rows.items()}


class _Down(_Stack):
    """The A of each projection, in one matmul."""

    def initial_value(self, shape: torch.Size, generator: torch.Generator) -> Tensor:
        return (2 * torch.rand(shape, generator=generator) - 1) / math.sqrt(shape[1])  # as PEFT draws it

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight)


class _Up(_Stack):
    """The B of each projection."""

    def initial_value(self, shape: torch.Size, generator: torch.Generator) -> Tensor:
        return torch.zeros(shape)  # so that training starts from the model as it is

    def forward(self, low: Tensor) -> list[Tensor]:
        """[..., projections x rank] to each projection's [..., outputs]."""
        parts = zip(low.chunk(len(self.sizes), dim=-1), self.weight.split(self.sizes), strict=True)
        return [F.linear(part, weight) for part, weight in parts]


class Adapter(nn.Module):
    """The adapters of one linear layer, which may hold several projections."""

    def __init__(self, outputs: dict[str, int], adapted: list[str], inputs: int, lora: Lora) -> None:
        """`outputs` has the width of each of the layer's projections, by its saved name."""
        super().__init__()
        self.enabled = True
        self.scale = lora.scale
        self.widths = list(outputs.values())
        self.places = [list(outputs).index(name) for name in adapted]
        self.down = _Down({f"{name}.{A}": lora.rank for name in adapted}, inputs)
        self.up = _Up({f"{name}.{B}": outputs[name] for name in adapted}, lora.rank)

    def forward(self, x: Tensor, frozen_output: Tensor) -> Tensor:
        if not self.enabled:
            return frozen_output
        parts = list(frozen_output.split(self.widths, dim=-1))
        for place, change in zip(self.places, self.up(self.down(x) * self.scale), strict=True):
            parts[place] = parts[place] + change
        return torch.cat(parts, dim=-1) if len(parts) > 1 else parts[0]


def add_adapters(model: nn.Module, lora: Lora) -> None:
    """Freeze `model`, and give each targeted projection an adapter."""
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(lora.trains_embeddings and name in (EMBEDDING, HEAD))
    for path, layer in list(model.named_modules()):
        parent, _, own_name = path.rpartition(".")
        if type(layer) is nn.Linear and layer.bias is None and own_name in lora.targets:  # from --model-code
            plain, layer = layer, Linear(layer.in_features, layer.out_features)
            layer.weight = cast(nn.Parameter, plain.weight)
            setattr(model.get_submodule(parent), own_name, layer)
        if isinstance(layer, Linear):
            outputs = {name.removesuffix(".weight"): shape[0] for name, shape in layer.saved_shapes(path).items()}
            if adapted := [name for name in outputs if name.rpartition(".")[2] in lora.targets]:
                layer.adapter = Adapter(outputs, adapted, layer.weight_shape[1], lora)


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """Inside, `model` computes what it did before training."""
    adapters = [module for module in model.modules() if isinstance(module, Adapter)]
    for adapter in adapters:
        adapter.enabled = False
    try:
        yield
    finally:
        for adapter in adapters:
            adapter.enabled = True


def is_adapter(name: str) -> bool:
    return name.endswith((A, B))


def only_trained(weights: Weights, lora: Lora) -> Weights:
    """Returns those of `weights` that LoRA trains. PEFT saves whole embeddings under the same names."""
    whole = (EMBEDDING, HEAD) if lora.trains_embeddings else ()
    return {name: tensor for name, tensor in weights.items() if is_adapter(name) or name in whole}


def merged(weights: Weights, scale: float) -> Weights:
    """A plain model's weights, with the adapters among `weights` added into them."""
    plain = {name: tensor for name, tensor in weights.items() if not is_adapter(name)}
    for projection in (name.removesuffix(A) for name in weights if name.endswith(A)):
        change = weights[projection + B].float() @ weights[projection + A].float()
        plain[f"{projection}weight"] = plain[f"{projection}weight"] + scale * change
    return plain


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
    """Returns the tensors under the names that our model gives them."""
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise InputError(f"{folder} holds no {ADAPTER_WEIGHTS}. Save the adapter again with safetensors.")
    try:
        return {name.removeprefix(PREFIX): tensor for name, tensor in load_file(folder / ADAPTER_WEIGHTS).items()}
    except SafetensorError as error:
        raise InputError(f"the adapter in {folder} is damaged or cut off ({error})") from None


def with_adapters_of(folder: Path, base: Weights) -> Weights:
    """`base`, with the folder's adapters merged into it."""
    adapters = read_adapters(folder)
    for name in (EMBEDDING, HEAD):
        if name in adapters and name in base and adapters[name].shape == base[name].shape:
            base = base | {name: adapters.pop(name).float()}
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
