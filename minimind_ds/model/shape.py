"""A model's shape: all that decides what it computes, but for its weights."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from minimind_ds.config.lora import Lora


@dataclass(frozen=True)
class Architecture:
    """A family of models, as transformers and llama.cpp know it."""

    transformers_class: str
    gguf_name: str
    qk_norm: bool = False  # whether queries and keys are normalised for each head
    qkv_bias: bool = False
    has_experts: bool = False
    gguf_interleaves_rope: bool = False  # whether llama.cpp rotates neighbouring pairs, and not a head's two halves
    default_head_dim: int | None = None  # where config.json gives none; None is the hidden size over the heads


GRANITE_MOE = "granitemoeshared"
# By config.json's model_type.
ARCHITECTURES = {
    "llama": Architecture("LlamaForCausalLM", "llama", gguf_interleaves_rope=True),
    "qwen2": Architecture("Qwen2ForCausalLM", "qwen2", qkv_bias=True),
    "qwen3": Architecture("Qwen3ForCausalLM", "qwen3", qk_norm=True, default_head_dim=128),
    "qwen3_moe": Architecture("Qwen3MoeForCausalLM", "qwen3moe", qk_norm=True, has_experts=True),
    GRANITE_MOE: Architecture(
        "GraniteMoeSharedForCausalLM", "granitemoe", has_experts=True, gguf_interleaves_rope=True
    ),
}


@dataclass(frozen=True)
class Experts:
    """Each block's feed-forward layer as several experts. Every expert has the shape's `intermediate_size`."""

    count: int
    active: int  # for one token
    shared_size: int = 0  # the width of an expert that every token goes through, if there is one


@dataclass(frozen=True)
class RopeScaling:
    """How RoPE's slow rotations are slowed further, for a longer context. The names are transformers'."""

    rope_type: Literal["linear", "llama3", "yarn"]
    factor: float
    original_max_position_embeddings: int = 0
    low_freq_factor: float = 1.0  # these two are Llama 3's
    high_freq_factor: float = 4.0
    attention_factor: float = 1.0  # these three are YaRN's
    beta_fast: float = 32.0
    beta_slow: float = 1.0


@dataclass(frozen=True)
class ModelCode:
    """This says that a user's file has changed the model. It is known by its digest, so it may move."""

    digest: str
    added_parameters: int = 0  # negative if it has taken some away
    can_decode: bool = True  # whether the key-value cache serves the changed model


@dataclass(frozen=True)
class ModelShape:
    """A new field needs a default that is true of the checkpoints that lack it."""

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
    experts: Experts | None = None
    rope_scaling: RopeScaling | None = None
    code: ModelCode | None = None

    @property
    def unchanged(self) -> ModelShape:
        """This is the model that --model-code is given."""
        return replace(self, code=None)

    @property
    def _added_parameters(self) -> int:
        return self.code.added_parameters if self.code else 0

    @property
    def qk_norm(self) -> bool:
        return ARCHITECTURES[self.architecture].qk_norm

    @property
    def qkv_bias(self) -> bool:
        return ARCHITECTURES[self.architecture].qkv_bias

    @property
    def active_width(self) -> int:
        """This is the width of the feed-forward layers that one token goes through, side by side."""
        if self.experts is None:
            return self.intermediate_size
        return self.experts.active * self.intermediate_size + self.experts.shared_size

    @property
    def _idle_block_parameters(self) -> int:
        """In the experts of one block that a token does not go through."""
        idle_experts = self.experts.count - self.experts.active if self.experts else 0
        return idle_experts * 3 * self.hidden_size * self.intermediate_size

    @property
    def block_matrix_parameters(self) -> int:
        """Counts those in one block's matrices, but for its router."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        return self.hidden_size * (attention + 3 * self.active_width) + self._idle_block_parameters

    @property
    def largest_matrix(self) -> int:
        """The parameters of a block's largest fused weight, which one rank's optimizer owns whole."""
        return 2 * self.hidden_size * self.intermediate_size * (self.experts.count if self.experts else 1)

    @property
    def parameters(self) -> int:
        """Counts all of them, with tied embeddings counted once."""
        block = self.block_matrix_parameters + 2 * self.hidden_size
        if self.qk_norm:
            block += 2 * self.head_dim
        if self.qkv_bias:
            block += (self.heads + 2 * self.kv_heads) * self.head_dim
        if self.experts:
            block += self.experts.count * self.hidden_size
        embeddings = self.vocab_size * self.hidden_size * (1 if self.tied_embeddings else 2)
        return self.layers * block + embeddings + self.hidden_size + self._added_parameters

    @property
    def active_parameters(self) -> int:
        """Counts those that one token goes through."""
        return self.parameters - self.layers * self._idle_block_parameters

    def adapter_parameters(self, lora: Lora) -> int:
        """Counts those that LoRA trains, as if --model-code had changed no projection."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        # Each projection has the hidden size on one side, and this on the other.
        widths = {"q_proj": queries, "k_proj": keys, "v_proj": keys, "o_proj": queries}
        sides = sum(self.hidden_size + widths.get(name, self.intermediate_size) for name in lora.targets)
        embeddings = self.vocab_size * self.hidden_size * (1 if self.tied_embeddings else 2)
        return self.layers * lora.rank * sides + (embeddings if lora.trains_embeddings else 0)

    @property
    def cache_bytes_per_token(self) -> int:
        """Returns the size of a token's keys and values while generating, in fp32."""
        return 2 * self.layers * self.kv_heads * self.head_dim * 4

    def flops_per_token(self, context: float) -> float:
        """Forward and backward matmuls, for a token that attends to `context` positions."""
        weights = (
            self.layers * (self.block_matrix_parameters - self._idle_block_parameters)
            + self.vocab_size * self.hidden_size
            + self._added_parameters
        )
        return 6 * weights + 12 * self.layers * self.heads * self.head_dim * context

    def with_vocabulary(self, tokens: int) -> ModelShape:
        """Grown, if need be, to hold a tokenizer of that many tokens."""
        return replace(self, vocab_size=max(self.vocab_size, tokens))

    def to_dict(self) -> dict[str, Any]:
        """As run.json shows it."""
        return {name: value for name, value in asdict(self).items() if value is not None}
