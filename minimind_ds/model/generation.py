"""Sample a continuation token by token, with a key-value cache."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from minimind_ds.model.attention import DocumentBounds
from minimind_ds.model.transformer import Transformer


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 256
    temperature: float = 0.8  # 0 is greedy
    top_k: int = 50
    top_p: float = 0.95
    seed: int | None = None


class CachedAttention:
    """One layer's kernel while generating: first the whole prompt, then one token a call."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.length = capacity, 0

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, bounds: DocumentBounds) -> Tensor:
        start, self.length = self.length, self.length + keys.shape[1]
        if start == 0:
            self.cache = keys.new_empty(2, 1, keys.shape[2], self.capacity, keys.shape[3])
        self.cache[:, :, :, start : self.length] = torch.stack([keys, values]).transpose(2, 3)
        keys, values = self.cache[:, :, :, : self.length]
        mixed = F.scaled_dot_product_attention(
            queries.transpose(1, 2), keys, values, is_causal=not start, enable_gqa=True
        )
        return mixed.transpose(1, 2)


def choose(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    if sampling.temperature == 0:
        return int(logits.argmax())
    top, tokens = logits.topk(min(sampling.top_k or len(logits), len(logits)))
    chances = ((top - top[0]) / sampling.temperature).softmax(-1)
    chances[chances.cumsum(0) - chances >= sampling.top_p] = 0
    return int(tokens[int(torch.multinomial(chances, 1, generator=generator))])


@torch.no_grad()
def generate(
    model: Transformer, prompt: Sequence[int], sampling: Sampling, stop_ids: Collection[int], known_tokens: int
) -> Iterator[int]:
    """Yield new tokens, up to but without a stop token. Only ids below `known_tokens` have a text."""
    device = model.device
    generator = torch.Generator()
    generator.manual_seed(generator.seed() if sampling.seed is None else sampling.seed)
    caches = [CachedAttention(len(prompt) + sampling.max_new_tokens) for _ in model.model.layers]
    fresh = list(prompt)
    for _ in range(sampling.max_new_tokens):
        positions = torch.arange(len(fresh), device=device)[None] + caches[0].length
        x, rotation = model.embed(torch.tensor([fresh], device=device), positions)
        bounds = DocumentBounds(positions)
        for block, cache in zip(model.model.layers, caches, strict=True):
            x = block(x, rotation, bounds, cache)
        token = choose(model.lm_head(model.model.norm(x[0, -1]))[:known_tokens].cpu(), sampling, generator)
        if token in stop_ids:
            return
        yield token
        fresh = [token]
