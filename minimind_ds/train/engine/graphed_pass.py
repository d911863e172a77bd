"""A micro-batch's forward and backward pass, replayed as one CUDA graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from minimind_ds.data.sample.collate import LIST_BLOCK, LISTS, MicroBatch
from minimind_ds.runtime.cuda_graph import are_close, replayed

# It adds the gradient of a batch's loss, times a factor, to the parameters'. It returns the objective's sums.
Pass = Callable[[MicroBatch, Tensor | float], dict[str, Tensor]]
ROOM_TO_GROW = 1.25


class GraphedPass:
    """A graph has fixed shapes, but the numbers of a batch's documents and targets vary.

    Those lists end in filler, so they are stretched to the graph's lengths with more of it. A batch that does not fit
    gets a new graph in place of the old one. The lengths only grow, so that soon stops happening.
    """

    def __init__(self, run_pass: Pass, parameters: list[nn.Parameter], warn: Callable[[str], None]) -> None:
        self._run_pass = run_pass
        self._parameters = parameters
        self._warn = warn
        self._device = parameters[0].device
        self._lengths = dict.fromkeys(LISTS, 0)
        # What the graph reads.
        self._factor = torch.zeros((), device=self._device)
        self._batch: MicroBatch | None = None
        self._replay: Callable[[], list[Tensor]] | None = None
        self._names: list[str] = []
        self._has_failed = False
        self.peak_memory = 0  # the allocator sees a graph's memory only while it is recorded

    def __call__(self, batch: MicroBatch, factor: float, is_last: bool) -> dict[str, Tensor]:
        """Does what the plain pass does. After the step's last one, the gradients are valid until the next call."""
        self._factor.fill_(factor)
        if not self._has_failed and not self._fits(batch):
            self._record(batch)
        if self._replay is None:
            return self._run_pass(batch.to(self._device), factor)
        self._load(batch)
        sums, *gradients = self._replay()
        if self._parameters[0].grad is None:
            self._set_gradients(gradients if is_last else torch._foreach_mul(gradients, 1.0))
        else:
            torch._foreach_add_(self._gradients(), gradients)
        return dict(zip(self._names, sums.clone().unbind(), strict=True))

    def _fits(self, batch: MicroBatch) -> bool:
        own = self._batch
        if own is None or (own.inputs.shape, own.style) != (batch.inputs.shape, batch.style):
            return False
        return all(getattr(batch, name).shape[-1] <= length for name, length in self._lengths.items())

    def _load(self, batch: MicroBatch) -> None:
        assert self._batch is not None
        for values, place in zip(batch.to(self._device).stretched(self._lengths), self._batch, strict=True):
            if isinstance(place, Tensor):
                place.copy_(cast(Tensor, values))

    def _record(self, batch: MicroBatch) -> None:
        most = batch.inputs.numel() + LIST_BLOCK
        for name, length in self._lengths.items():
            wanted = round(getattr(batch, name).shape[-1] * ROOM_TO_GROW)
            self._lengths[name] = min(most, max(length, wanted + -wanted % LIST_BLOCK))
        self._replay, self._batch = None, batch.to(self._device).stretched(self._lengths)
        so_far = self._gradients()
        try:
            self._replay = replayed("training", self._lone_pass, are_close, self._warn)
        finally:
            self._set_gradients(so_far)
        self._has_failed = self._replay is None
        self.peak_memory = torch.cuda.max_memory_allocated(self._device)

    def _lone_pass(self) -> list[Tensor]:
        """Returns the sums, and then the gradients of this pass alone."""
        assert self._batch is not None
        self._set_gradients([None] * len(self._parameters))
        sums = self._run_pass(self._batch, self._factor)
        self._names = list(sums)
        return [torch.stack(list(sums.values())), *self._gradients()]

    def _gradients(self) -> list[Tensor]:
        return [cast(Tensor, parameter.grad) for parameter in self._parameters]

    def _set_gradients(self, gradients: Sequence[Tensor | None]) -> None:
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient
