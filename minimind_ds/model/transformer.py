"""MiniMind's transformer. Saved tensors carry the names of Llama, Qwen and upstream."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from minimind_ds.config.lora import Lora
from minimind_ds.errors import InputError
from minimind_ds.model import attention, code
from minimind_ds.model.adapters import add_adapters, is_adapter
from minimind_ds.model.attention import DocumentBounds, Kernel
from minimind_ds.model.dropout import Dropout, multipliers
from minimind_ds.model.feed_forward import FeedForward, MixtureOfExperts
from minimind_ds.model.head import AnyHead, ChangedHead, Head, chunk_losses_and_gradients
from minimind_ds.model.layers import (
    INIT_STD,
    Embedding,
    FusedBias,
    FusedLinear,
    Layer,
    Linear,
    RMSNorm,
    Weights,
    saved_tensors,
)
from minimind_ds.model.prepacked import prepacked
from minimind_ds.model.rope import Rotation, rotate, rotation_for
from minimind_ds.model.shape import ModelCode, ModelShape

MAX_BLOCKS_PER_GRAPH = 8
MAX_BLOCKS_PER_OVERLAPPED_GRAPH = 2  # a graph needs all its weights at its start, and gives its gradients at its end
BEFORE_LAYERS = -1
SLOW_CPU_BLOCK_PARAMETERS = 100_000
MAX_COMPILED_VARIANTS = 64
# This fusion of RMSNorm's backward pass is reported to be slower, and to exceed a consumer card's shared memory.
COMPILER_OPTIONS = {"triton.mix_order_reduction": False}
# The compiler pads by a batch's size. Another size would be compiled anew, and unchecked.
FOR_CHANGING_SHAPES = COMPILER_OPTIONS | {"shape_padding": False}
Routings = list[Tensor]  # what each `MixtureOfExperts` did; empty for a dense model


@dataclass(frozen=True)
class ComputePath:
    """How the model computes. Every path gives the same result, up to rounding; the defaults are the plain one."""

    kernel: Kernel = attention.plain
    compiled: bool = False
    chunked_head: bool = False
    fixed_shape: bool = True  # whether every batch has the same rows and length
    overlaps: bool = False  # whether gradients and weights travel between ranks meanwhile
    int8: bool = False  # whether the blocks' matmuls take 8-bit integers
    cuda_graphs: bool = False  # whether the engine records a pass once, and replays it

    def uncompiled(self) -> ComputePath:
        """The nearest path without torch.compile, which the CPU's matmul kernel needs to be fast."""
        kernel = attention.by_document if self.kernel is attention.matmul else self.kernel
        return replace(self, kernel=kernel, compiled=False, int8=False)

    def describe(self) -> str:
        """Returns words for the first screen."""
        words = [f"{self.kernel.__name__.replace('_', '-')} attention", "compiled" if self.compiled else "not compiled"]
        options = {"int8 matmuls": self.int8, "CUDA graphs": self.cuda_graphs}
        return ", ".join([*words, *(name for name, is_on in options.items() if is_on)])


class Attention(nn.Module):
    """Grouped-query attention."""

    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        self.head_dim = shape.head_dim
        self.head_counts = [shape.heads, shape.kv_heads, shape.kv_heads]
        self.qkv_proj = FusedLinear(shape.hidden_size, q_proj=queries, k_proj=keys, v_proj=keys)
        self.qkv_bias = FusedBias(**self.qkv_proj.outputs) if shape.qkv_bias else nn.Identity()
        self.o_proj = Linear(queries, shape.hidden_size)
        self.q_norm = RMSNorm(shape.head_dim, shape.eps) if shape.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(shape.head_dim, shape.eps) if shape.qk_norm else nn.Identity()

    def forward(self, x: Tensor, rotation: Rotation, bounds: DocumentBounds, kernel: Kernel) -> Tensor:
        """[rows, length, hidden size] to the same."""
        projected = self.qkv_bias(self.qkv_proj(x))
        heads = projected.unflatten(-1, (-1, self.head_dim))  # [rows, length, all heads, head_dim]
        queries, keys, values = heads.split(self.head_counts, dim=2)
        # Rotated together, which compiles to one kernel in place of two.
        rotated = rotate(torch.cat([self.q_norm(queries), self.k_norm(keys)], dim=2), rotation)
        queries, keys = rotated.split(self.head_counts[:2], dim=2)
        # A copy of the values, since a view would keep all of `heads` until the backward pass.
        return self.o_proj(attention.span_by_span(kernel, queries, keys, values.contiguous(), bounds).flatten(2))


class Block(nn.Module):
    """One pre-norm layer."""

    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(shape.hidden_size, shape.eps)
        self.self_attn = Attention(shape)
        self.post_attention_layernorm = RMSNorm(shape.hidden_size, shape.eps)
        sizes = shape.hidden_size, shape.intermediate_size
        self.mlp = MixtureOfExperts(*sizes, shape.experts) if shape.experts else FeedForward(*sizes)

    def forward(
        self, x: Tensor, rotation: Rotation, bounds: DocumentBounds, kernel: Kernel, dropout: Dropout | None = None
    ) -> tuple[Tensor, Routings]:
        """[rows, length, hidden size] to the same."""
        attended = self.self_attn(self.input_layernorm(x), rotation, bounds, kernel)
        x = x + (dropout.applied(attended, 0) if dropout else attended)
        output = self.mlp(self.post_attention_layernorm(x))
        change, *routings = output if isinstance(output, tuple) else [output]
        return x + (dropout.applied(change, 1) if dropout else change), routings


class Backbone(nn.Module):
    """Holds everything but the head, under the names that transformers gives it."""

    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        self.embed_tokens = Embedding(shape.vocab_size, shape.hidden_size)
        self.layers = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = RMSNorm(shape.hidden_size, shape.eps)


class Transformer(nn.Module):
    """Tokens to hidden states. `lm_head` turns those into logits; the losses are in `objectives`."""

    def __init__(
        self, shape: ModelShape, weights: Weights | None, device: torch.device | str = "cpu", lora: Lora | None = None
    ) -> None:
        """With no `weights` the parameters are allocated and left unset."""
        super().__init__()
        self.shape = shape
        self.lora = lora
        self.gradient_checkpointing = False
        self._recorded_routings: Routings | None = None
        # Called with a layer's number before it is used, while the last update may still be on its way.
        self.await_weights: Callable[[int], None] = lambda layer: None
        # A user's code may read values, and keeps its constants in buffers. So it gets a model on the CPU.
        with torch.device("cpu" if shape.code else device):
            self.model = Backbone(shape)
            self.lm_head: AnyHead = Head(shape.vocab_size, shape.hidden_size)
            if shape.tied_embeddings:
                self.lm_head.weight = self.model.embed_tokens.weight
            if shape.code:
                for parameter in self.parameters():  # else the code would read whatever the memory held before
                    nn.init.zeros_(parameter)
                self.change(shape.code, seed=0)
            if lora:
                add_adapters(self, lora)
        if shape.code and device != "meta":
            self.to(device)
        if weights is not None:
            for saved in saved_tensors(self):
                saved.view(saved.parameter).copy_(weights[saved.name])
        self.use(ComputePath())

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def change(self, by: ModelCode, seed: int) -> None:
        """Lets a user's file change the modules. What it draws at random goes by `seed`."""
        file = code.file_of(by)
        with code.blamed_on(file.path), torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(seed)
            returned = file.modify(self)
            if returned is not None and returned is not self:
                raise InputError(f"modify(model) in {file.path} must change the model that it is given, in place")
            if len(self.model.layers) != self.shape.layers:
                raise InputError(f"{file.path} changes the number of layers; --num-hidden-layers does that")
        if not isinstance(self.lm_head, AnyHead):
            self.lm_head = ChangedHead(self.lm_head)
        for parameter in self.parameters():
            parameter.data = parameter.data.contiguous()

    def use(self, path: ComputePath) -> None:
        """Compute by `path` from now on."""

        def prepared(function: Callable, options: dict[str, Any] = COMPILER_OPTIONS) -> Callable:
            # Shapes are fixed unless `forward` marks them as changing.
            return torch.compile(function, dynamic=False, options=options) if path.compiled else function

        if path.compiled:
            # Each size of micro-batch is a variant, and past torch's limit of 8 the model would run uncompiled.
            torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, MAX_COMPILED_VARIANTS)
        if path.compiled and self.shape.experts:
            # Advice that does not apply to a router: it is meant to be fp32, and its softmax is tiny.
            warnings.filterwarnings("ignore", r"TensorFloat32 tensor cores|\s*Online softmax is disabled")
        options = COMPILER_OPTIONS if path.fixed_shape else FOR_CHANGING_SHAPES
        self.path = path
        for layer in self.modules():
            if isinstance(layer, Linear):
                layer.in_int8 = path.int8
        self._run_norm = prepared(_run_norm, options)
        self._run_blocks = prepared(_run_blocks, options)
        self._blocks_per_graph = _blocks_per_graph(self.shape, self.device, path)
        self.lm_head.run_chunk = prepared(chunk_losses_and_gradients) if path.chunked_head else None

    def _embed(self, inputs: Tensor, positions: Tensor) -> tuple[Tensor, Rotation]:
        """The first block's input [rows, length, hidden size], and the rotation for `positions`."""
        x = self.model.embed_tokens(inputs)
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))  # a 16-bit residual stream halves its traffic
        return x, rotation_for(positions, self.shape)

    def forward(
        self, inputs: Tensor, bounds: DocumentBounds, dropout: float = 0.0, dropout_keys: Tensor | None = None
    ) -> Tensor:
        """Turns token ids [rows, length] into the last, normalised hidden states [rows, length, hidden size].

        Dropout needs a key for each token.
        """
        self.await_weights(BEFORE_LAYERS)
        x, rotation = self._embed(inputs, bounds.positions)
        bounds, kernel = self._for_the_kernel(bounds), self.path.kernel
        for tensor in rotation:
            self._marked(tensor)
        blocks, routings = list(self.model.layers), []
        dropouts = [
            None
            if dropout_keys is None
            else Dropout(dropout, self._marked(dropout_keys), multipliers(layer, self.shape.hidden_size, x.device))
            for layer in range(len(blocks))
        ]
        run, blocks_at_once = self._run_blocks, self._blocks_per_graph
        if self.gradient_checkpointing and torch.is_grad_enabled():
            run, blocks_at_once = partial(checkpoint, run, use_reentrant=False), 1
        for first in range(0, len(blocks), blocks_at_once):
            some = slice(first, first + blocks_at_once)
            self.await_weights(first + blocks_at_once - 1)
            x, routed = run(blocks[some], self._marked(x), rotation, bounds, kernel, dropouts[some])
            routings += routed
        if self._recorded_routings is not None:
            self._recorded_routings[:] = routings
        return self._run_norm(self.model.norm, self._marked(x))

    @contextmanager
    def recording_routings(self) -> Iterator[Routings]:
        """Yields a list that gets the experts' routings of the last forward pass in the block."""
        routings: Routings = []
        outer, self._recorded_routings = self._recorded_routings, routings
        try:
            yield routings
        finally:
            self._recorded_routings = outer

    def _for_the_kernel(self, bounds: DocumentBounds) -> DocumentBounds:
        """Without what it does not read, which would only make the compiler meet more variants."""
        self._marked(bounds.positions)
        if self.path.compiled and bounds.prompts:
            torch._dynamo.maybe_mark_dynamic(bounds.prompts.places, [1, 2])
        if self.path.kernel not in (attention.varlen, attention.by_document):
            return bounds._replace(offsets=None, span=bounds.span if self.path.fixed_shape else 0)
        if self.path.compiled and bounds.offsets is not None:
            for tensor in (bounds.offsets, *(bounds.prompts or ())[1:]):
                torch._dynamo.maybe_mark_dynamic(tensor, 0)  # the number of documents varies
        return bounds._replace(span=0, given_positions=bounds.positions if self.shape.code else None)

    def with_kernels(
        self, inputs: Tensor, positions: Tensor, kernels: Sequence[Kernel], only_attention: bool = False
    ) -> Tensor:
        """Computes what `forward` does, uncompiled and with a kernel for each layer, such as one that keeps a cache.

        With `only_attention`, which is all that filling a cache needs, it ends after the last layer's attention.
        """
        self.await_weights(self.shape.layers)
        x, rotation = self._embed(inputs, positions)
        for block, kernel in zip(self.model.layers, kernels, strict=True):
            if only_attention and kernel is kernels[-1] and type(block) is Block:
                return block.self_attn(block.input_layernorm(x), rotation, DocumentBounds(positions), kernel)
            x, _ = block(x, rotation, DocumentBounds(positions), kernel)
        return self.model.norm(x)

    def sharing_copy(self) -> Transformer:
        """Returns a model on the plain path, whose weights share their memory with these."""
        copy = Transformer(self.shape, None, "meta", self.lora)
        copy.load_state_dict(self.state_dict(), assign=True)
        return copy.to(self.device)

    def for_decoding(self, dtype: torch.dtype) -> Transformer:
        """A copy whose matrices are cast and prepacked already. Otherwise that would be done for each token."""
        copy = self.sharing_copy()
        for layer in copy.modules():
            if isinstance(layer, Layer):
                weight = layer.weight.detach()
                weight = weight.to(dtype) if layer.role in ("matrices", "embeddings") else weight
                if isinstance(layer, Linear | Head) and not self.shape.code:  # a user's code may read the weight
                    weight = prepacked(weight)
                layer.weight = nn.Parameter(weight, requires_grad=False)
        return copy

    def _marked(self, tensor: Tensor) -> Tensor:
        """Tell the compiler if rows and length will change, so that it compiles once for all of them."""
        if self.path.compiled and not self.path.fixed_shape:
            torch._dynamo.maybe_mark_dynamic(tensor, [0, 1])
        return tensor


def _blocks_per_graph(shape: ModelShape, device: torch.device, path: ComputePath) -> int:
    """Each call of a compiled graph costs host time, and each block in a graph costs compile time."""
    calls_are_negligible = device.type == "cpu" and shape.block_matrix_parameters > SLOW_CPU_BLOCK_PARAMETERS
    if calls_are_negligible or path.cuda_graphs or not path.fixed_shape:  # changing shapes are far slower to compile
        return 1
    # Groups of one size share their compiled code.
    most = MAX_BLOCKS_PER_OVERLAPPED_GRAPH if path.overlaps else MAX_BLOCKS_PER_GRAPH
    return max(size for size in range(1, most + 1) if shape.layers % size == 0)


def _run_blocks(
    blocks: list[Block],
    x: Tensor,
    rotation: Rotation,
    bounds: DocumentBounds,
    kernel: Kernel,
    dropouts: list[Dropout | None],
) -> tuple[Tensor, Routings]:
    routings = []
    for block, dropout in zip(blocks, dropouts, strict=True):
        x, routed = block(x, rotation, bounds, kernel, dropout)
        routings += routed
    return x, routings


def _run_norm(norm: RMSNorm, x: Tensor) -> Tensor:
    return norm(x)


def layer_of(name: str) -> int:
    """The number of the block that a saved tensor belongs to, or BEFORE_LAYERS if it is in none."""
    return int(name.split(".")[2]) if name.startswith("model.layers.") else BEFORE_LAYERS


def tensor_shapes(shape: ModelShape) -> dict[str, torch.Size]:
    """The tensors that a model file of this shape holds."""
    return {saved.name: saved.shape for saved in saved_tensors(Transformer(shape, None, "meta"))}


def initial_weights(
    shape: ModelShape,
    seed: int,
    embedding_std: float = INIT_STD,
    signed_norm: bool = False,
    initializer_range: float = INIT_STD,
) -> Weights:
    """Random weights, the same on every machine.

    A head that is the embedding begins by predicting each token to follow itself. Signs in the last norm cancel that.
    """
    generator = torch.Generator().manual_seed(seed)
    tensors = list(saved_tensors(Transformer(shape.unchanged, None, "meta")))
    weights = {}
    for saved in sorted(tensors, key=lambda saved: _is_beyond_dense(saved.name, shape)):
        weights[saved.name] = saved.initial_value(generator)
        if isinstance(saved.module, Embedding):
            weights[saved.name] *= embedding_std / INIT_STD
        if saved.role != "norms":
            weights[saved.name] *= initializer_range / INIT_STD
    if signed_norm and shape.tied_embeddings:
        weights["model.norm.weight"][::2] *= -1
    return changed_weights(shape, {saved.name: weights[saved.name] for saved in tensors}, seed)


def changed_weights(shape: ModelShape, unchanged: Weights, seed: int) -> Weights:
    """Returns what the shape's code makes of a model with those weights. So the code decides how its modules start."""
    if shape.code is None:
        return unchanged
    model = Transformer(shape.unchanged, unchanged)
    model.change(shape.code, seed)
    return {saved.name: saved.view(saved.parameter) for saved in saved_tensors(model)}


def _is_beyond_dense(name: str, shape: ModelShape) -> bool:
    """Routers and further experts are drawn last. So for one seed, a model with experts starts with the same attention
    as the dense model of its active size, and the luck of that draw does not decide between the two.
    """
    if shape.experts is None:
        return False
    further = (f".experts.{number}." for number in range(shape.experts.active, shape.experts.count))
    return any(part in name for part in (".mlp.gate.", *further))


def initial_adapters(shape: ModelShape, lora: Lora, seed: int) -> Weights:
    """Adapters that change nothing yet, the same on every machine."""
    generator = torch.Generator().manual_seed(seed)
    tensors = saved_tensors(Transformer(shape, None, "meta", lora))
    return {saved.name: saved.initial_value(generator) for saved in tensors if is_adapter(saved.name)}
