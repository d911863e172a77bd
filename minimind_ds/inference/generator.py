"""Sample continuations of a batch of prompts, token by token, with a key-value cache."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from minimind_ds.model.attention import DocumentBounds
from minimind_ds.model.transformer import Transformer

MAX_IDLE_SHARE = 0.125
GREEDY_BELOW = 1e-6  # dividing by a lower temperature could overflow


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen."""

    max_new_tokens: int = 256
    temperature: float = 0.8  # 0 is greedy
    top_k: int = 50  # 0 is all
    top_p: float = 0.95


class Prompt(NamedTuple):
    """One sequence to continue. Its own seed makes its tokens independent of the rest of the batch."""

    tokens: Sequence[int]
    seed: int | None = None  # None is a fresh one


class NewToken(NamedTuple):
    """A token that was generated for the prompt with that number."""

    prompt: int
    token: int


class KeyValueCache:
    """One layer's attention kernel while generating: first the whole prompts, then one token a row at each call."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._cache: Tensor | None = None  # [2, rows, kv_heads, capacity, head_dim]: keys and values, by position
        self._longest = 0  # the positions in use, in the longest row

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, bounds: DocumentBounds) -> Tensor:
        rows, length, kv_heads, head_dim = keys.shape
        queries = queries.transpose(1, 2)  # [rows, heads, length, head_dim]
        fresh = torch.stack([keys, values]).transpose(2, 3)
        self._longest += length
        if self._cache is None:
            # Prompts are padded on the right, where causal attention does not look. New tokens overwrite the padding.
            self._cache = keys.new_zeros(2, rows, kv_heads, self._capacity, head_dim)
            self._cache[:, :, :, :length] = fresh
            # Repeated, since with enable_gqa all but FlashAttention fall back to a kernel of quadratic memory.
            keys, values = (part.repeat_interleave(queries.shape[1] // kv_heads, dim=1) for part in fresh)
            mixed = F.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        else:
            position = bounds.positions[:, :, None, None]  # [rows, 1, 1, 1]
            self._cache.scatter_(3, position.expand_as(fresh), fresh)
            visible = torch.arange(self._longest, device=keys.device) <= position
            # The query heads that share a key head go in as that head's rows.
            grouped = queries.reshape(rows, kv_heads, -1, head_dim)
            mixed = F.scaled_dot_product_attention(grouped, *self._in_use(), visible).reshape(queries.shape)
        return mixed.transpose(1, 2)

    def _in_use(self) -> tuple[Tensor, Tensor]:
        assert self._cache is not None
        return self._cache[0, :, :, : self._longest], self._cache[1, :, :, : self._longest]

    def keep(self, rows: Tensor) -> None:
        """Forget all other rows. One that is named twice is copied."""
        assert self._cache is not None
        self._cache = self._cache[:, rows]


def _draw_from_all(logits: Tensor, temperature: float, generators: Sequence[torch.Generator]) -> list[int]:
    """Where a uniform number falls among the summed chances. It needs no sort, and leaves the logits on the device."""
    uniform = torch.cat([torch.rand(1, generator=own) for own in generators]).to(logits.device)
    summed = (logits / temperature).softmax(-1).cumsum(-1)  # [rows, vocabulary]
    return (
        torch.searchsorted(summed, (1 - uniform[:, None]) * summed[:, -1:])
        .clamp(max=logits.shape[1] - 1)
        .flatten()
        .tolist()
    )


def choose(logits: Tensor, sampling: Sampling, generators: Sequence[torch.Generator]) -> list[int]:
    """A token for each row of `logits` [rows, vocabulary], drawn with that row's generator."""
    if sampling.temperature < GREEDY_BELOW:
        return logits.argmax(-1).tolist()
    if not sampling.top_k and sampling.top_p == 1:
        return _draw_from_all(logits, sampling.temperature, generators)
    logits, vocabulary = logits.cpu(), logits.shape[1]
    top, tokens = logits.topk(min(sampling.top_k or vocabulary, vocabulary))  # [rows, top_k], likeliest first
    chances = ((top - top[:, :1]) / sampling.temperature).softmax(-1)
    # Nucleus sampling (Holtzman et al., 2020): a token is dropped if the likelier ones already add up to top_p.
    chances[chances.cumsum(-1) - chances >= sampling.top_p] = 0
    drawn = [torch.multinomial(row, 1, generator=own) for row, own in zip(chances, generators, strict=True)]
    return tokens.gather(1, torch.stack(drawn)).flatten().tolist()


def _seeded(seed: int | None) -> torch.Generator:
    generator = torch.Generator()
    return generator.manual_seed(generator.seed() if seed is None else seed)


@torch.no_grad()
def generate(
    model: Transformer, prompts: Sequence[Prompt], sampling: Sampling, stop_ids: Collection[int], known_tokens: int
) -> Iterator[NewToken]:
    """Yield tokens as they come. A sequence ends with a stop token, which is yielded too, and leaves the batch.

    Only ids below `known_tokens` have a text, so only those are chosen.
    """
    device = model.device
    hidden, lengths, caches = _prefill(model, prompts, sampling.max_new_tokens)
    generators = [_seeded(prompt.seed) for prompt in prompts]
    in_batch = list(range(len(prompts)))  # which prompt each row of the batch belongs to
    finished: set[int] = set()
    for count in range(1, sampling.max_new_tokens + 1):
        logits = model.lm_head(hidden)[:, :known_tokens]  # [rows, known tokens]
        tokens = choose(logits, sampling, [generators[prompt] for prompt in in_batch])
        for prompt, token in zip(in_batch, tokens, strict=True):
            if prompt not in finished:
                yield NewToken(prompt, token)
            if token in stop_ids:
                finished.add(prompt)
        rows = [row for row, prompt in enumerate(in_batch) if prompt not in finished]
        if not rows or count == sampling.max_new_tokens:
            return
        # Dropping rows copies the caches, so finished ones idle until there are enough of them.
        if len(rows) <= (1 - MAX_IDLE_SHARE) * len(in_batch):
            kept = torch.tensor(rows, device=device)
            for cache in caches:
                cache.keep(kept)
            lengths, in_batch, tokens = lengths[kept], [in_batch[row] for row in rows], [tokens[row] for row in rows]
        hidden = model.with_kernels(torch.tensor(tokens, device=device)[:, None], lengths[:, None], caches)[:, 0]
        lengths = lengths + 1


def _prefill(
    model: Transformer, prompts: Sequence[Prompt], new_tokens: int
) -> tuple[Tensor, Tensor, list[KeyValueCache]]:
    """Each prompt's last hidden state and length, and the caches. Equal prompts, as in a group, are computed once."""
    rows: dict[tuple[int, ...], int] = {}
    row_of_prompt = [rows.setdefault(tuple(prompt.tokens), len(rows)) for prompt in prompts]
    inputs = pad_sequence([torch.tensor(tokens) for tokens in rows], batch_first=True).to(model.device)
    caches = [KeyValueCache(inputs.shape[1] + new_tokens) for _ in range(model.shape.layers)]
    hidden = model.with_kernels(inputs, torch.arange(inputs.shape[1], device=model.device).expand_as(inputs), caches)
    copies = torch.tensor(row_of_prompt, device=model.device)
    if len(rows) < len(prompts):
        for cache in caches:
            cache.keep(copies)
    lengths = torch.tensor([len(prompt.tokens) for prompt in prompts], device=model.device)
    return hidden[copies, lengths - 1], lengths, caches


def continuation(
    model: Transformer, prompt: Prompt, sampling: Sampling, stop_ids: Collection[int], known_tokens: int
) -> Iterator[int]:
    """The new tokens for one prompt, without the stop token."""
    for new in generate(model, [prompt], sampling, stop_ids, known_tokens):
        if new.token not in stop_ids:
            yield new.token
