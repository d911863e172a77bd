"""Knowledge distillation (Hinton et al., 2015): learn a teacher's whole distribution beside the next token."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from minimind_ds.config.batch import IGNORE
from minimind_ds.data.sample.collate import MicroBatch
from minimind_ds.data.sample.examples import Examples
from minimind_ds.model.transformer import Transformer
from minimind_ds.objectives.frozen import SeparateModel
from minimind_ds.objectives.log_probabilities import kl_divergence, states_at_targets
from minimind_ds.objectives.next_token import NextToken
from minimind_ds.objectives.objective import LOSS, RunContext


@dataclass
class Distillation(NextToken):
    """The mean over a step's targets of (1 - weight) x cross-entropy + weight x T^2 x KL(teacher || student)."""

    teacher: str
    distill_weight: float = 0.5
    distill_temperature: float = 1.5

    name = "distillation"
    inputs = ("teacher",)
    loss_by_token = True
    charts = {"cross_entropy": "Cross-entropy", "kl": "KL divergence"}

    @property
    def teacher_name(self) -> str:
        return self.teacher

    def describe(self) -> str:
        options = f"weight {self.distill_weight:g}, temperature {self.distill_temperature:g}"
        return f", by distillation from {self.teacher}: {options}"

    def begin(self, run: RunContext) -> None:
        super().begin(run)
        assert isinstance(run.frozen, SeparateModel)
        self._teacher = run.frozen
        self._teacher_rows = run.frozen.model.shape.vocab_size

    def sums(self, model: Transformer, batch: MicroBatch) -> dict[str, Tensor]:
        _, teacher_states = self._teacher.at_targets(model, batch)
        states = states_at_targets(model, batch)
        loss, cross_entropy, kl = model.lm_head(states, batch.targets, self._terms, teacher_states, summed=True)
        return {LOSS: loss, "cross_entropy": cross_entropy, "kl": kl}

    def _terms(self, logits: Tensor, targets: Tensor, teacher_states: Tensor) -> Tensor:
        """A chunk's loss and its two parts, [tokens, 3]. In fp32, since in 16 bits the divergence can be negative."""
        shared = min(self._teacher_rows, logits.shape[1])  # either model may have more rows, which stand for no text
        with torch.no_grad():
            teacher_logits = self._teacher.model.lm_head(teacher_states)[:, :shared]
            teacher = (teacher_logits / self.distill_temperature).log_softmax(-1)  # [tokens, shared]
        student = (logits / self.distill_temperature).log_softmax(-1)[:, :shared]
        kl = kl_divergence(teacher, student, targets)
        cross_entropy = F.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="none")
        # T^2 keeps the gradient's size as the temperature changes.
        loss = (1 - self.distill_weight) * cross_entropy + self.distill_weight * self.distill_temperature**2 * kl
        return torch.stack([loss, cross_entropy, kl], dim=1)

    def trial_loss(self, model: Transformer, batch: MicroBatch) -> Tensor:
        return super().trial_loss(model, batch._replace(inputs=batch.inputs % self._teacher_rows))

    def validation_metrics(self, means: dict[str, float], examples: Examples) -> dict[str, float]:
        """The validation loss is the cross-entropy, so that it compares with that of a run without a teacher."""
        return super().validation_metrics({LOSS: means["cross_entropy"], "kl": means["kl"]}, examples)
