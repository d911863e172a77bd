"""Multiply each token by its own expert's matrix, with shapes that do not depend on the routing.

So it compiles to one graph, and the host never waits to learn how many tokens an expert has. The tokens are
sorted into a buffer, in the first of these ways that applies:

- On a CPU, which reads the counts at no cost, each expert multiplies its own stretch.
- While decoding there are few tokens, and reading the weights is all the work. Each expert gets room for all tokens.
- Where torch has a grouped matmul kernel, that does what the CPU does. Elsewhere it would wait for the counts.
- Else the buffer is cut into equal blocks, and each block gets a copy of its expert's weights.
"""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# More blocks waste less on padding, and copy the weights more often.
BLOCKS_AN_EXPERT = 4
# A CPU builds a 16-bit matmul kernel for each new shape, which can take longer than the matmul. So it gets few shapes.
CPU_BLOCKS_AN_EXPERT = 16
MAX_DECODED_TOKENS = 512
KERNEL_ALIGNMENT = 16  # rows
Way = Literal["stretches", "room for all", "kernel", "blocks"]


class Grouping(NamedTuple):
    """Where the tokens lie in a buffer that is sorted by expert."""

    way: Way
    slots: Tensor  # [tokens]: each token's row
    counts: Tensor  # [experts]: each expert's rows, padding included. The buffer's last rows may be nobody's.
    rows: int
    block_experts: Tensor | None = None  # [blocks, experts], one-hot


def way_for(x: Tensor) -> Way:
    """`x` holds the tokens, as [tokens, hidden size]."""
    if x.device.type == "cpu":
        return "stretches"
    if torch.compiler.is_compiling():
        # Only there, so that a kernel which fails the check before step 1 is given up along with compiling.
        has_kernel = x.dtype == torch.bfloat16 and torch.cuda.get_device_capability(x.device)[0] in (9, 10)
        return "kernel" if has_kernel else "blocks"
    return "room for all" if len(x) <= MAX_DECODED_TOKENS and not torch.is_grad_enabled() else "blocks"


def _block_count(experts: int) -> int:
    return (BLOCKS_AN_EXPERT + 1) * experts - 1


def padding_share(experts: int) -> float:
    """What a GPU's blocks add to the experts' work."""
    return _block_count(experts) / (BLOCKS_AN_EXPERT * experts) - 1


def group(chosen: Tensor, experts: int, way: Way) -> Grouping:
    """`chosen` [tokens] is each token's expert. No token is dropped, however uneven that is."""
    tokens = len(chosen)
    if way == "room for all":
        slots = chosen * tokens + torch.arange(tokens, device=chosen.device)
        return Grouping(way, slots, chosen.new_full((experts,), tokens), experts * tokens)
    numbers = torch.arange(experts, device=chosen.device)
    is_chosen = (numbers[:, None] == chosen).long()  # [experts, tokens]
    # Each expert's rows are padded to whole blocks, which takes less than one more block for each.
    block_rows = (tokens - 1) // ((BLOCKS_AN_EXPERT if way == "blocks" else CPU_BLOCKS_AN_EXPERT) * experts) + 1
    if way == "kernel":
        block_rows = KERNEL_ALIGNMENT
    own_blocks = (is_chosen.sum(1) + block_rows - 1) // block_rows  # [experts]
    if way == "kernel":  # it must get no empty stretch, and leaves rows that are nobody's unwritten
        own_blocks = own_blocks.clamp(min=1)
        all_blocks = tokens // block_rows + experts + 1
        own_blocks = own_blocks + (numbers == experts - 1) * (all_blocks - own_blocks.sum())
    ends = own_blocks.cumsum(0)
    starts = ends - own_blocks
    slots = ((starts[:, None] * block_rows + is_chosen.cumsum(1) - 1) * is_chosen).sum(0)
    counts = own_blocks * block_rows
    if way == "kernel":
        return Grouping(way, slots, counts, all_blocks * block_rows)
    if way == "stretches":
        return Grouping(way, slots, counts, tokens + experts * (block_rows - 1))
    blocks = torch.arange(_block_count(experts), device=chosen.device)[:, None]
    return Grouping(way, slots, counts, len(blocks) * block_rows, (starts <= blocks) & (blocks < ends))


def grouped_linear(x: Tensor, weights: Tensor, grouping: Grouping) -> Tensor:
    """`x` [rows, inputs] by `weights` [experts, outputs, inputs]. An expert with no tokens gets a gradient of zero."""
    if grouping.way == "room for all":  # under autocast, which keeps its cast of the weights from token to token
        return torch.bmm(weights, x.unflatten(0, (len(weights), -1)).mT).mT.flatten(0, 1)
    weights = weights.to(x.dtype)
    if grouping.way == "stretches":
        return _by_expert(x, weights, grouping.counts)
    if grouping.block_experts is None:
        return F.grouped_mm(x, weights.mT, offs=grouping.counts.cumsum(0).int())
    # A product with a one-hot matrix copies each block's weights, and its gradient adds the blocks up in a fixed order.
    by_block = (grouping.block_experts.to(x.dtype) @ weights.flatten(1)).unflatten(1, weights.shape[1:])
    return (x.unflatten(0, (len(by_block), -1)) @ by_block.mT).flatten(0, 1)


def _split(rows: Tensor, counts: Tensor) -> tuple[Tensor, ...]:
    """Each expert's rows."""
    sizes = counts.tolist()
    return rows[: sum(sizes)].split(sizes)


# Custom operators, which the compiler calls without looking inside.
@torch.library.custom_op("minimind_ds::by_expert", mutates_args=())
def _by_expert(x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    output = x.new_empty(len(x), weights.shape[1])
    for tokens, weight, result in zip(_split(x, counts), weights, _split(output, counts), strict=True):
        torch.mm(tokens, weight.T, out=result)
    output[int(counts.sum()) :] = 0
    return output


@torch.library.custom_op("minimind_ds::expert_gradients", mutates_args=())
def _expert_gradients(x: Tensor, output_gradient: Tensor, counts: Tensor) -> Tensor:
    gradients = x.new_empty(len(counts), output_gradient.shape[1], x.shape[1])
    for tokens, incoming, result in zip(_split(x, counts), _split(output_gradient, counts), gradients, strict=True):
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
