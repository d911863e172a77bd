"""MiniMind's transformer. Tensors carry the Llama and Qwen3 names."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from minimind_ds.model import attention
from minimind_ds.model.attention import Kernel, Structure
from minimind_ds.model.presets import ModelShape

INIT_STD = 0.02
Rotation = tuple[Tensor, Tensor]


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(size)), eps

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps) * self.weight).to(x.dtype)


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    cos, sin = rotation
    first, second = x.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        self.head_dim = shape.head_dim
        self.q_proj = nn.Linear(shape.hidden_size, shape.heads * shape.head_dim, bias=False)
        self.k_proj = nn.Linear(shape.hidden_size, shape.kv_heads * shape.head_dim, bias=False)
        self.v_proj = nn.Linear(shape.hidden_size, shape.kv_heads * shape.head_dim, bias=False)
        self.o_proj = nn.Linear(shape.heads * shape.head_dim, shape.hidden_size, bias=False)
        self.q_norm = RMSNorm(shape.head_dim, shape.eps) if shape.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(shape.head_dim, shape.eps) if shape.qk_norm else nn.Identity()

    def forward(self, x: Tensor, rotation: Rotation, structure: Structure, kernel: Kernel) -> Tensor:
        queries, keys, values = (
            projection(x).unflatten(-1, (-1, self.head_dim)) for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        queries, keys = rotate(self.q_norm(queries), rotation), rotate(self.k_norm(keys), rotation)
        return self.o_proj(kernel(queries, keys, values, structure).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(shape.hidden_size, shape.intermediate_size, bias=False)
        self.up_proj = nn.Linear(shape.hidden_size, shape.intermediate_size, bias=False)
        self.down_proj = nn.Linear(shape.intermediate_size, shape.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(shape.hidden_size, shape.eps)
        self.self_attn = Attention(shape)
        self.post_attention_layernorm = RMSNorm(shape.hidden_size, shape.eps)
        self.mlp = FeedForward(shape)

    def forward(self, x: Tensor, rotation: Rotation, structure: Structure, kernel: Kernel) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rotation, structure, kernel)
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nn.Module):
    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(shape.vocab_size, shape.hidden_size)
        self.layers = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = RMSNorm(shape.hidden_size, shape.eps)


class Transformer(nn.Module):
    def __init__(self, shape: ModelShape, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.shape = shape
        self.kernel: Kernel = attention.plain
        self.gradient_checkpointing = False
        with torch.device("meta"):
            self.model = Decoder(shape)
            self.lm_head = nn.Linear(shape.hidden_size, shape.vocab_size, bias=False)
        if shape.tied_embeddings:
            weights = {**weights, "lm_head.weight": weights["model.embed_tokens.weight"]}
        self.load_state_dict({name: tensor.float().clone() for name, tensor in weights.items()}, assign=True)
        if shape.tied_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight
        self.set_compiled(False)

    def set_compiled(self, compiled: bool, dynamic: bool | None = False) -> None:
        """All blocks share one compiled function, so compiling costs the same at any depth."""
        self.compiled = compiled
        prepare: Any = partial(torch.compile, dynamic=dynamic) if compiled else lambda function: function
        self._run_block, self._run_loss = prepare(_run_block), prepare(_summed_loss)

    def embed(self, inputs: Tensor, positions: Tensor) -> tuple[Tensor, Rotation]:
        x = self.model.embed_tokens(inputs)
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))  # a 16-bit residual stream halves its traffic
        # Not a buffer: casting the model to 16 bits would round the frequencies too.
        exponents = torch.arange(0, self.shape.head_dim, 2, device=x.device).float() / self.shape.head_dim
        angles = positions[:, :, None, None].float() * (1.0 / self.shape.rope_theta**exponents)
        return x, (angles.cos(), angles.sin())

    def hidden(self, inputs: Tensor, positions: Tensor, boundaries: Tensor | None = None) -> Tensor:
        x, rotation = self.embed(inputs, positions)
        structure = attention.structure_of(positions, boundaries if self.kernel is attention.varlen else None)
        if self.compiled and structure.boundaries is not None:
            torch._dynamo.maybe_mark_dynamic(structure.boundaries, 0)
        for block in self.model.layers:
            if self.gradient_checkpointing and torch.is_grad_enabled():
                x = checkpoint(self._run_block, block, x, rotation, structure, self.kernel, use_reentrant=False)
            else:
                x = self._run_block(block, x, rotation, structure, self.kernel)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(self.model.norm(hidden)).float()

    def forward(self, inputs: Tensor, targets: Tensor, positions: Tensor, boundaries: Tensor | None = None) -> Tensor:
        """The loss summed over the targets; -100 marks positions that have none."""
        return self._run_loss(self, self.hidden(inputs, positions, boundaries), targets)


def _run_block(block: Block, x: Tensor, rotation: Rotation, structure: Structure, kernel: Kernel) -> Tensor:
    return block(x, rotation, structure, kernel)


def _summed_loss(model: Transformer, hidden: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(model.logits(hidden).flatten(0, 1), targets.flatten(), reduction="sum")


def tensor_shapes(shape: ModelShape) -> dict[str, torch.Size]:
    with torch.device("meta"):
        shapes = {f"model.{name}": tensor.shape for name, tensor in Decoder(shape).state_dict().items()}
    return shapes if shape.tied_embeddings else {**shapes, "lm_head.weight": shapes["model.embed_tokens.weight"]}


def initial_weights(shape: ModelShape, seed: int) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return {
        name: torch.ones(size) if len(size) == 1 else torch.randn(size, generator=generator) * INIT_STD
        for name, size in tensor_shapes(shape).items()
    }
