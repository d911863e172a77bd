"""The output layer, and its loss in chunks, so that the logits of a whole batch never exist at once."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from minimind_ds.config.batch import IGNORE, ceil_div
from minimind_ds.model.layers import Layer
from minimind_ds.model.prepacked import linear

# Logits in a chunk. A GPU wants few launches; a CPU wants little memory.
CHUNK_LOGITS = {"cuda": 1 << 27, "cpu": 1 << 22}
MIN_CHUNK_TOKENS = 128
# A chunk's weight gradient is a sum over thousands of tokens. Divided by this, it stays inside fp16's range.
FP16_HEADROOM = 64

ChunkFunction = Callable[..., tuple[Tensor, Tensor, Tensor]]
PerToken = Callable[..., Tensor]  # it takes a chunk's fp32 logits, its targets and its part of any extra tensors


def chunk_tokens(vocabulary: int, hidden_size: int, device_type: str) -> int:
    """The most tokens in a chunk. With fewer than `hidden_size`, its weight gradient would outweigh its logits."""
    return max(MIN_CHUNK_TOKENS, hidden_size, CHUNK_LOGITS[device_type] // vocabulary)


def chunk_losses_and_gradients(
    hidden: Tensor, weight: Tensor, targets: Tensor, frozen: bool, per_token: PerToken | None, *extras: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's loss, and the gradients of their sum for `hidden` and (over FP16_HEADROOM) `weight`.

    The loss is the cross-entropy, or else the first column that `per_token` gives.
    """
    counts = (targets != IGNORE)[:, None]  # [tokens, 1]
    logits = (hidden @ weight.T).float()  # [tokens, vocabulary]
    if per_token:
        losses, logit_gradient = _by_autograd(per_token, logits, targets, *extras)
    else:
        losses, logit_gradient = _cross_entropy(logits, targets.clamp(min=0)[:, None], hidden.dtype)
    logit_gradient = logit_gradient.to(hidden.dtype)
    weight_gradient = losses.new_zeros(()) if frozen else logit_gradient.T @ (hidden * counts / FP16_HEADROOM)
    return losses * counts, (logit_gradient @ weight) * counts, weight_gradient


def _cross_entropy(logits: Tensor, targets: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Also returns its gradient for the logits: the probabilities, less one at the target."""
    of_targets = logits.sub_(logits.amax(-1, keepdim=True)).gather(1, targets)
    totals = logits.exp_().sum(-1, keepdim=True)
    gradient = logits.mul_(totals.reciprocal()).to(dtype)
    return totals.log() - of_targets, gradient.scatter_(1, targets, (of_targets.exp() / totals - 1).to(dtype))


def _by_autograd(per_token: PerToken, logits: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
    def loss_and_terms(logits: Tensor) -> tuple[Tensor, Tensor]:
        terms = per_token(logits, *others)
        return terms[:, 0].sum(), terms

    gradient, terms = torch.func.grad(loss_and_terms, has_aux=True)(logits)
    return terms, gradient


def _chunks(hidden: Tensor, vocabulary: int) -> list[slice]:
    """Returns nearly equal ranges of tokens, within the device's budget."""
    tokens, hidden_size = hidden.shape
    count = ceil_div(tokens, chunk_tokens(vocabulary, hidden_size, hidden.device.type))
    return [slice(tokens * chunk // count, tokens * (chunk + 1) // count) for chunk in range(count)]


def _of_any_length(tensor: Tensor) -> Tensor:
    """Else each number of targets would compile anew."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor


class ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradient while its logits are at hand, so the backward pass only has to scale."""

    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        weight: Tensor,
        run_chunk: ChunkFunction,
        per_token: PerToken | None,
        *targets_and_extras: Tensor,
    ) -> Tensor:
        frozen = not context.needs_input_grad[1]
        weight = weight.detach().to(hidden.dtype)

        def run(chunk: slice) -> tuple[Tensor, Tensor, Tensor]:
            states, targets, *extras = (_of_any_length(part[chunk].detach()) for part in (hidden, *targets_and_extras))
            return run_chunk(states, weight, targets, frozen, per_token, *extras)

        chunks = _chunks(hidden, len(weight))
        if len(chunks) == 1:
            losses, hidden_gradient, weight_gradient = run(chunks[0])
        else:
            by_chunk, hidden_gradient = [], torch.empty_like(hidden)
            weight_gradient = hidden.new_zeros(() if frozen else weight.shape, dtype=torch.float32)
            for chunk in chunks:
                losses, hidden_gradient[chunk], term = run(chunk)
                by_chunk.append(losses)
                weight_gradient += term
            losses = torch.cat(by_chunk)
        context.save_for_backward(hidden_gradient, weight_gradient)
        return losses.sum(0) if per_token else losses.sum()

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        hidden_gradient, weight_gradient = context.saved_tensors
        scale = scale[0] if scale.dim() else scale
        # In fp32, or the scale would be rounded to 16 bits. Autograd casts each result to its input's type.
        for_weight = weight_gradient.float() * (scale * FP16_HEADROOM) if context.needs_input_grad[1] else None
        return hidden_gradient.float() * scale, for_weight, *(None for _ in context.needs_input_grad[2:])


class AnyHead(nn.Module):
    """Hidden states to logits or, given targets, to their summed cross-entropy or another function of each.

    All go through `forward`, because that is where ZeRO-3 gathers the weight.
    """

    # None computes all logits at once with autograd: the plain path, which the chunked one is checked against.
    run_chunk: ChunkFunction | None = None

    def forward(
        self,
        hidden: Tensor,
        targets: Tensor | None = None,
        per_token: PerToken | None = None,
        *extras: Tensor,
        summed: bool = False,
    ) -> Tensor:
        """`hidden` is [..., hidden size]; with `targets` [tokens] it is [tokens, hidden size].

        `per_token` returns [chunk, ...]. With `summed` that is [chunk, terms], with zeros where there is no target.
        Their sums are returned, of which only the first has a gradient. That is faster, since it needs no logits twice.
        """
        if targets is None:
            return self._logits(hidden)
        if per_token and summed:
            sums = self._summed_terms(per_token, hidden, targets, *extras)
            return torch.cat([sums[:1], sums[1:].detach()])
        if per_token:
            return self._each_token(per_token, hidden, targets, *extras)
        return self._summed_loss(hidden, targets)

    def log_probabilities(self, hidden: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        """[tokens]: of each target, and 0 where there is none."""

        def of_chunk(logits: Tensor, wanted: Tensor) -> Tensor:
            scaled = logits if temperature == 1 else logits / temperature
            return -F.cross_entropy(scaled, wanted, ignore_index=IGNORE, reduction="none")

        return self(hidden, targets, of_chunk)

    def _logits(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError

    def _each_token(self, per_token: PerToken, hidden: Tensor, *others: Tensor) -> Tensor:
        return per_token(self._logits(hidden), *others)

    def _summed_terms(self, per_token: PerToken, hidden: Tensor, *others: Tensor) -> Tensor:
        return self._each_token(per_token, hidden, *others).sum(0)

    def _summed_loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(self._logits(hidden), targets, ignore_index=IGNORE, reduction="sum")


class ChangedHead(AnyHead):
    """It holds the module that --model-code has put in the head's place, which turns hidden states into logits."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def _logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.module(hidden)
        return logits.float()


class Head(AnyHead, Layer):
    """One matrix, which goes through the tokens in chunks."""

    role = "embeddings"

    def _summed_loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        if self.run_chunk is None:
            return super()._summed_loss(hidden, targets)
        if not torch.is_grad_enabled():
            total = hidden.new_zeros((), dtype=torch.float32)
            for chunk in _chunks(hidden, self.weight_shape[0]):
                total += super()._summed_loss(hidden[chunk], targets[chunk])
            return total
        return ChunkedLoss.apply(hidden, self.weight, self.run_chunk, None, targets)

    def _summed_terms(self, per_token: PerToken, hidden: Tensor, *others: Tensor) -> Tensor:
        if self.run_chunk is None or not torch.is_grad_enabled():
            return super()._summed_terms(per_token, hidden, *others)
        return ChunkedLoss.apply(hidden, self.weight, self.run_chunk, per_token, *others)

    def _logits(self, hidden: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(hidden.device.type):
            hidden = hidden.to(self.weight.dtype)  # a frozen fp32 model may get 16-bit states
        return linear(hidden, self.weight).float()

    def _each_token(self, per_token: PerToken, hidden: Tensor, *others: Tensor) -> Tensor:
        """A token's gradient may depend on later ones, so each chunk's logits are computed again for it."""

        def run(states: Tensor, *parts: Tensor) -> Tensor:
            return per_token(self._logits(states), *parts)

        chunks = _chunks(hidden, self.weight_shape[0])
        if len(chunks) > 1 and torch.is_grad_enabled():
            run = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
        return torch.cat([run(hidden[chunk], *(tensor[chunk] for tensor in others)) for chunk in chunks])
