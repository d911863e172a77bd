"""FlashAttention on a CPU, one document at a time. Its time goes by the documents' lengths, and not by the rows'.

It is one operator, because the compiler cannot follow a loop whose length depends on the data. Queries, keys and
values are all [1, heads, tokens, dim], with the rows laid end to end.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor


def _documents(offsets: Tensor, prompts: Tensor | None, dtype: torch.dtype) -> Iterator[tuple[slice, Any, Any]]:
    """Yields each document's tokens, the tokens that it attends to, and the kernel's options for its mask."""
    bounds = offsets.unique_consecutive()  # without the filler
    shared = [(0, 0)] * (len(bounds) - 1) if prompts is None else prompts[:, bounds[:-1]].T.tolist()
    for (first, end), (prompt_start, prompt_length) in zip(pairwise(bounds.tolist()), shared, strict=True):
        own = slice(first, end)
        if not prompt_length:
            yield own, own, {"dropout_p": 0.0, "is_causal": True}
            continue
        seen = torch.cat([torch.arange(prompt_start, prompt_start + prompt_length), torch.arange(first, end)])
        mask = torch.full((end - first, len(seen)), -torch.inf, dtype=dtype).triu_(prompt_length + 1)
        yield own, seen, {"dropout_p": 0.0, "is_causal": False, "attn_mask": mask}


@torch.library.custom_op("minimind_ds::document_attention", mutates_args=(), device_types="cpu")
def attend(
    queries: Tensor, keys: Tensor, values: Tensor, offsets: Tensor, prompts: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns the output, and the log of each softmax's sum, which the backward pass needs.

    `prompts` [2, tokens] has where each token's shared prompt begins, and its length.
    """
    mixed, log_sums = _empty_outputs(queries)
    for own, seen, options in _documents(offsets, prompts, queries.dtype):
        mixed[:, :, own], log_sums[:, :, own] = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            queries[:, :, own], keys[:, :, seen], values[:, :, seen], **options
        )
    return mixed, log_sums


@attend.register_fake
def _empty_outputs(queries: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(queries), queries.new_empty(queries.shape[:3], dtype=torch.float32)


@torch.library.custom_op("minimind_ds::document_attention_backward", mutates_args=(), device_types="cpu")
def _gradients(
    upstream: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    offsets: Tensor,
    prompts: Tensor | None,
    mixed: Tensor,
    log_sums: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    for_queries, for_keys, for_values = _zero_gradients(upstream, queries, keys, values)
    for own, seen, options in _documents(offsets, prompts, queries.dtype):
        inputs = upstream[:, :, own], queries[:, :, own], keys[:, :, seen], values[:, :, seen]
        terms = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *inputs, mixed[:, :, own], log_sums[:, :, own], **options
        )
        for_queries[:, :, own] = terms[0]
        for_keys[:, :, seen] += terms[1]
        for_values[:, :, seen] += terms[2]
    return for_queries, for_keys, for_values


@_gradients.register_fake
def _zero_gradients(
    _: Tensor, queries: Tensor, keys: Tensor, values: Tensor, *__: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return torch.zeros_like(queries), torch.zeros_like(keys), torch.zeros_like(values)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs, *output)


def _backward(context: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(upstream, *context.saved_tensors), None, None


attend.register_autograd(_backward, setup_context=_save)
