"""Multiply each token by its own expert's matrix, with shapes that do not depend on the routing.

So it compiles to one graph, and the host never waits to learn how many tokens an expert has.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

# More blocks waste less on padding, and copy the weights more often.
BLOCKS_AN_EXPERT = 4


class Grouping(NamedTuple):
    """Where the tokens lie in a buffer that is sorted by expert."""

    slots: Tensor  # [tokens]: each token's row
    counts: Tensor  # [experts]: each expert's rows, padding included
    rows: int
    block_experts: Tensor | None  # [blocks, experts], one-hot, if the buffer is cut into equal blocks


def uses_blocks(device: torch.device) -> bool:
    """A CPU reads the counts at no cost, and needs no padding."""
    return device.type != "cpu"


def group(chosen: Tensor, experts: int) -> Grouping:
    """`chosen` [tokens] is each token's expert. No token is dropped, however uneven that is."""
    numbers = torch.arange(experts, device=chosen.device)
    is_chosen = (numbers[:, None] == chosen).long()  # [experts, tokens]
    counts, rows, block_experts = is_chosen.sum(1), len(chosen), None
    if uses_blocks(chosen.device):
        # Each expert's rows are padded to whole blocks, which takes less than one more block for each.
        block_rows = (len(chosen) - 1) // (BLOCKS_AN_EXPERT * experts) + 1
        blocks = torch.arange((BLOCKS_AN_EXPERT + 1) * experts - 1, device=chosen.device)[:, None]
        own_blocks = (counts + block_rows - 1) // block_rows
        ends = own_blocks.cumsum(0)
        counts, rows = own_blocks * block_rows, len(blocks) * block_rows
        block_experts = (ends - own_blocks <= blocks) & (blocks < ends)
    starts = counts.cumsum(0) - counts
    slots = ((starts[:, None] + is_chosen.cumsum(1) - 1) * is_chosen).sum(0)
    return Grouping(slots, counts, rows, block_experts)


def grouped_linear(x: Tensor, weights: Tensor, grouping: Grouping) -> Tensor:
    """`x` [rows, inputs] by `weights` [experts, outputs, inputs]. An expert with no tokens gets a gradient of zero."""
    weights = weights.to(x.dtype)
    if grouping.block_experts is None:
        return _by_expert(x, weights, grouping.counts)
    # A product with a one-hot matrix copies each block's weights, and its gradient adds the blocks up in a fixed order.
    by_block = (grouping.block_experts.to(x.dtype) @ weights.flatten(1)).unflatten(1, weights.shape[1:])
    return (x.unflatten(0, (len(by_block), -1)) @ by_block.mT).flatten(0, 1)


# Custom operators, which the compiler calls without looking inside.
@torch.library.custom_op("minimind_ds::by_expert", mutates_args=())
def _by_expert(x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    output, sizes = x.new_empty(len(x), weights.shape[1]), counts.tolist()
    for tokens, weight, result in zip(x.split(sizes), weights, output.split(sizes), strict=True):
        torch.mm(tokens, weight.T, out=result)
    return output


@torch.library.custom_op("minimind_ds::expert_gradients", mutates_args=())
def _expert_gradients(x: Tensor, output_gradient: Tensor, counts: Tensor) -> Tensor:
    gradients, sizes = x.new_empty(len(counts), output_gradient.shape[1], x.shape[1]), counts.tolist()
    for tokens, incoming, result in zip(x.split(sizes), output_gradient.split(sizes), gradients, strict=True):
        torch.mm(incoming.T, tokens, out=result)
    return gradients


def _keep_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
    x, weights, counts = context.saved_tensors
    for_weights = _expert_gradients(x, gradient, counts) if context.needs_input_grad[1] else None
    return _by_expert(gradient, weights.mT, counts), for_weights, None


_by_expert.register_fake(lambda x, weights, counts: x.new_empty(x.shape[0], weights.shape[1]))
_expert_gradients.register_fake(lambda x, gradient, counts: x.new_empty(counts.shape[0], gradient.shape[1], x.shape[1]))
_by_expert.register_autograd(_backward, setup_context=_keep_inputs)
