"""Try out a model that --model-code has changed, before it is trained.

A model that sees later tokens reaches a fine loss and is useless, so that must not wait for a person to notice.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor

from minimind_ds.errors import InputError
from minimind_ds.generation.agreement import decoding_disagreement
from minimind_ds.model.attention import DocumentBounds
from minimind_ds.model.code import blamed_on, file_of
from minimind_ds.model.layers import INIT_STD, saved_tensors
from minimind_ds.model.shape import ModelCode, ModelShape
from minimind_ds.model.transformer import Transformer, initial_weights

ROW_LENGTH, SECOND_DOCUMENT, LATE = 96, 29, 70  # the last two are columns
TOLERANCE = 1e-4


def checked(shape: ModelShape, code: ModelCode) -> ModelShape:
    """Returns the shape with that code, or refuses it."""
    path, shape = file_of(code).path, replace(shape, code=code)
    with blamed_on(path):
        generator = torch.Generator().manual_seed(0)
        first = Transformer(shape.unchanged, initial_weights(shape.unchanged, seed=0))
        first.change(code, seed=1)
        weights = {saved.name: saved.view(saved.parameter) for saved in saved_tensors(first)}
        for tensor in weights.values():  # a module that starts at zero would hide what it does
            tensor += torch.randn(tensor.shape, generator=generator) * INIT_STD
        model = Transformer(shape, weights)
        tokens = torch.randint(shape.vocab_size, (2, ROW_LENGTH), generator=generator)
        if problem := next(chain(_problems(model, tokens), _unsaved_state(first, model, tokens)), None):
            raise InputError(f"--model-code {path}: {problem}")
    added = sum(tensor.numel() for tensor in weights.values()) - shape.unchanged.parameters
    return replace(shape, code=ModelCode(code.digest, added, _can_decode(model)))


def _logits(model: Transformer, tokens: Tensor, second_document: int = SECOND_DOCUMENT) -> Tensor:
    """Each row of `tokens` holds two documents. Returns [rows, length, vocabulary]."""
    columns = torch.arange(tokens.shape[1])
    positions = torch.where(columns < second_document, columns, columns - second_document).expand_as(tokens)
    hidden = model(tokens, DocumentBounds(positions.contiguous()))
    logits: Tensor = model.lm_head(hidden.flatten(0, 1))
    return logits.unflatten(0, tokens.shape)


def _problems(model: Transformer, tokens: Tensor) -> Iterator[str]:
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    logits = _logits(model, tokens)
    logits.square().mean().backward()
    for name, count in Counter(saved.name for saved in saved_tensors(model)).items():
        if count > 1:
            yield f"two tensors would be saved as {name}. Give yours another name."
    for name, parameter in model.named_parameters():
        if parameter.grad is None:
            yield f"{name} gets no gradient. Remove it if it is unused, or make it a buffer if it is a constant."
    for name, buffer in model.named_buffers():
        if name not in buffers or not torch.equal(buffer, buffers[name]):
            yield f"the buffer {name} changes as the model runs, and buffers are neither saved nor shared by ranks."
    if logits.shape[-1] != model.shape.vocab_size:
        yield f"the model must give {model.shape.vocab_size:,} logits for each token."
    model.requires_grad_(False)
    yield from _leaks(model, tokens, logits.detach()[0])


def _leaks(model: Transformer, tokens: Tensor, wanted: Tensor) -> Iterator[str]:
    """Changes some tokens, and looks at the logits of the first row that must not change with them."""

    def differ(got: Tensor, columns: slice) -> bool:
        return bool((got - wanted[columns]).abs().max() > TOLERANCE * wanted.abs().max())

    def depends(watched: slice, row: int, changed: slice) -> bool:
        others = tokens.clone()
        others[row, changed] = (others[row, changed] + 1) % model.shape.vocab_size
        return differ(_logits(model, others)[0, watched], watched)

    everything, first, second = slice(None), slice(SECOND_DOCUMENT), slice(SECOND_DOCUMENT, None)
    if depends(everything, 0, slice(0)):
        yield "the model draws random numbers, so its update would depend on the ranks. For dropout, use --dropout."
    if depends(slice(LATE), 0, slice(LATE, None)):
        yield "a token sees later ones, so the model would read off what it is to predict."
    if depends(second, 0, first) or depends(everything, 1, everything):
        yield "a token sees other documents. A row holds several, and bounds.positions is 0 where each begins."
    if differ(_logits(model, tokens[:1, second], second_document=0)[0], second):
        yield "a document's result depends on its place in the row. Take positions from bounds.positions."


@torch.no_grad()
def _unsaved_state(first: Transformer, loaded: Transformer, tokens: Tensor) -> Iterator[str]:
    """Both have the same parameters. But the code has met `loaded` with another seed, and before it had weights."""
    wanted = _logits(first, tokens)
    if not wanted.isfinite().all():
        yield "the model's logits are not finite."
    if not (_logits(loaded, tokens) - wanted).abs().max() <= TOLERANCE * wanted.abs().max():
        yield (
            "it keeps something that is random, or computed from the weights, outside of its parameters. Only those "
            "are saved, so make it an nn.Parameter."
        )


def _can_decode(model: Transformer) -> bool:
    try:
        return decoding_disagreement(model, "fp32") is None
    except Exception:  # such as keys of another shape than the cache has
        return False
