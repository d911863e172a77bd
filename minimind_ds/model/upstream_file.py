"""Upstream's .pth files. They hold only tensors, so the shape is worked out from those."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from minimind_ds.errors import InputError
from minimind_ds.model.layers import EMBEDDING, HEAD, Weights
from minimind_ds.model.shape import GRANITE_MOE, Experts, ModelShape

UPSTREAM_HEADS = 8  # a .pth does not record it, and every upstream model has eight
FIRST_LAYER = "model.layers.0."


def read_pth(path: Path) -> Weights:
    """No code in the file is run."""
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged or hostile pickle fails in many ways
        raise InputError(
            f"{path} is not a file of plain tensors ({type(error).__name__}); no code in it was run"
        ) from None
    if isinstance(saved, dict) and isinstance(saved.get("model"), dict):
        saved = saved["model"]  # upstream's resume files
    if not isinstance(saved, dict) or not all(isinstance(tensor, Tensor) for tensor in saved.values()):
        raise InputError(f"{path} is not a state dict")
    return {re.sub(r"^(module\.|_orig_mod\.)+", "", str(name)): tensor for name, tensor in saved.items()}


def assumptions(shape: ModelShape, path: Path) -> str:
    """What `infer_shape` could not read from the file."""
    assumed = [f"a RoPE base of {shape.rope_theta:g}", *([] if shape.qk_norm else [f"{shape.heads} attention heads"])]
    if shape.experts:
        assumed.append(f"{shape.experts.active} active of its {shape.experts.count} experts")
    return f"{path} does not record its settings, so upstream's are assumed: {', '.join(assumed)}"


def infer_shape(weights: Weights, path: Path) -> ModelShape:
    """What the tensors do not tell is taken to be as upstream has it."""
    if weights and all(".lora." in name for name in weights):
        raise InputError(
            f"{path} holds only upstream's LoRA matrices, and no model. Merge them into their base with upstream's "
            "code, and name that file."
        )
    router = weights.get(f"{FIRST_LAYER}mlp.gate.weight")
    feed_forward = "mlp.gate" if router is None else "mlp.experts.0.gate"
    try:
        vocab_size, hidden_size = weights[EMBEDDING].shape
        queries, keys, gate = (
            len(weights[f"{FIRST_LAYER}{name}_proj.weight"]) for name in ("self_attn.q", "self_attn.k", feed_forward)
        )
    except KeyError as missing:
        raise InputError(f"{path} is not a MiniMind2 or minimind-3 model: it has no {missing}") from None
    norm = weights.get(f"{FIRST_LAYER}self_attn.q_norm.weight")
    head_dim = queries // UPSTREAM_HEADS if norm is None else len(norm)
    shape = ModelShape(
        hidden_size=hidden_size,
        layers=sum(name.endswith(".input_layernorm.weight") for name in weights),
        heads=queries // head_dim,
        kv_heads=keys // head_dim,
        head_dim=head_dim,
        intermediate_size=gate,
        architecture="llama" if norm is None else "qwen3",  # a .pth has only its tensors to go by
        eps=1e-5 if norm is None else 1e-6,
        vocab_size=vocab_size,
        tied_embeddings=torch.equal(weights.get(HEAD, weights[EMBEDDING]), weights[EMBEDDING]),
    )
    if router is None:
        return shape
    # MiniMind2 takes two experts beside a shared one, and minimind-3 takes one.
    shared = weights.get(f"{FIRST_LAYER}mlp.shared_experts.0.gate_proj.weight")
    if (shared is None) == (norm is None):
        raise InputError(f"{path} has the experts of neither MiniMind2 nor minimind-3, so its routing is unknown")
    if shared is None:
        return replace(shape, architecture="qwen3_moe", experts=Experts(len(router), active=1))
    return replace(shape, architecture=GRANITE_MOE, experts=Experts(len(router), 2, len(shared)))
