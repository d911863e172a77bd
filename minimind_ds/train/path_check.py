"""Hold the model's fast path against the plain one on the CPU in fp32: the loss, and every tensor's gradient."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from minimind_ds.config.precision import Precision, number_format
from minimind_ds.data.collate import MicroBatch, from_rows
from minimind_ds.data.documents import IGNORE
from minimind_ds.model.layers import Weights, saved_tensors
from minimind_ds.model.presets import ModelShape
from minimind_ds.model.transformer import Transformer
from minimind_ds.objectives.next_token import summed_loss
from minimind_ds.train import device as devices

SMALL_BATCH_TOKENS = 512
# On 30 layers, rounding alone gives 5e-6, 0.009 and 0.08. Attention that leaks between documents gives over 0.8.
TOLERANCE = {"fp32": 1e-3, "fp16": 0.05, "bf16": 0.25}
LOSS_SCALE = 4096.0  # keeps fp16's small gradients from vanishing


class PathCheck:
    """Four random documents, and what the plain path makes of them.

    The fast path gets them repeated to fill a whole micro-batch. So the check runs the very kernels that will train,
    and doubles as the trial of memory.
    """

    def __init__(self, shape: ModelShape, weights: Weights, row_length: int, precision: Precision) -> None:
        self.row_length = row_length
        self.precision = precision
        self.tolerance = TOLERANCE[number_format(precision)]
        total = min(row_length, SMALL_BATCH_TOKENS)
        lengths = [1, total * 2 // 5, max(1, total // 11)]
        lengths.append(total - sum(lengths))
        chance = np.random.default_rng(0)
        # Each is [3, length]: inputs, targets and positions.
        self._documents = [np.stack([*chance.integers(shape.vocab_size, size=(2, n)), np.arange(n)]) for n in lengths]
        self._wanted = self._results(Transformer(shape, weights), self._batch(1, total), "fp32")

    def error(self, model: Transformer, rows: int) -> float:
        """The largest relative error of `model` on a micro-batch of `rows`. It leaves no gradient behind."""
        got = self._results(model, self._batch(rows, self.row_length), self.precision)
        errors = []
        for ours, wanted in zip(got, self._wanted, strict=True):
            wanted = wanted.to(model.device)
            errors.append((ours - wanted).norm() / wanted.norm())
        return float(torch.stack(errors).max())

    def _batch(self, rows: int, length: int) -> MicroBatch:
        """The documents in another order in each row, as often as they fit."""
        repeats, rest = divmod(length, sum(document.shape[1] for document in self._documents))
        padding = np.stack([np.zeros(rest, np.int64), np.full(rest, IGNORE), np.arange(rest)])
        lines = []
        for row in range(rows):
            turn = row % len(self._documents)
            order = self._documents[turn:] + self._documents[:turn]
            lines.append(np.concatenate([*order * repeats, padding], axis=1))
        return from_rows(*np.stack(lines, axis=1))

    @staticmethod
    def _results(model: Transformer, batch: MicroBatch, precision: Precision) -> list[Tensor]:
        """The mean loss and its gradients, all times LOSS_SCALE."""
        scale = LOSS_SCALE / int((batch.targets != IGNORE).sum())
        try:
            # As in the engine, 16-bit weights run without autocast.
            with devices.autocast(model.device, precision if precision == "bf16" else "fp32"):
                loss = summed_loss(model, batch.to(model.device)) * scale
            loss.backward()
            gradients = [(saved, saved.layer.weight.grad) for saved in saved_tensors(model)]
            return [loss.detach(), *(saved.view(gradient) for saved, gradient in gradients if gradient is not None)]
        finally:
            model.zero_grad()
