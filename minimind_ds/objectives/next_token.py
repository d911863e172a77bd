"""Next-token prediction, for pretraining and for fine-tuning on conversations."""

from __future__ import annotations

import math
from dataclasses import dataclass

from torch import Tensor

from minimind_ds.config.batch import IGNORE
from minimind_ds.data.sample.collate import MicroBatch
from minimind_ds.data.sample.examples import Examples
from minimind_ds.data.sample.packing import each_piece
from minimind_ds.data.sample.sampler import Sampler
from minimind_ds.model.transformer import Transformer
from minimind_ds.objectives.log_probabilities import states_at_targets
from minimind_ds.objectives.objective import LOSS, Metrics, Objective, RunContext

MAX_LOG_PERPLEXITY = 700  # exp overflows above it


@dataclass
class NextToken(Objective):
    """The mean cross-entropy over a step's targets."""

    name = "next token"
    has_perplexity = True
    loss_by_token = False

    def begin(self, run: RunContext) -> None:
        super().begin(run)
        self._tokenizer = run.tokenizer
        self._counted_bytes: dict[Examples, int] = {}

    def sums(self, model: Transformer, batch: MicroBatch) -> dict[str, Tensor]:
        return {LOSS: model.lm_head(states_at_targets(model, batch), batch.targets)}

    def trial_loss(self, model: Transformer, batch: MicroBatch) -> Tensor:
        return self.total_loss(self.sums_with_balance(model, batch))

    def describe(self) -> str:
        return ""

    def headline(self, metrics: Metrics) -> list[str]:
        if "perplexity" not in metrics:
            return super().headline(metrics)
        measures = [f"perplexity {metrics['perplexity']:,.1f}", f"{metrics['bits_per_byte']:.3f} bits a byte"]
        return super().headline(metrics) + measures

    def validation_metrics(self, means: dict[str, float], examples: Examples) -> dict[str, float]:
        if examples not in self._counted_bytes:
            self._counted_bytes[examples] = self._target_bytes(examples)
        bits = means[LOSS] * examples.targets / math.log(2)
        return means | {
            "perplexity": math.exp(min(means[LOSS], MAX_LOG_PERPLEXITY)),
            "bits_per_byte": bits / max(1, self._counted_bytes[examples]),
        }

    def _target_bytes(self, examples: Examples) -> int:
        """How much UTF-8 text the targets stand for."""
        total = 0
        for step in Sampler(examples, seed=0).epoch_steps(rows_per_step=1024):
            for piece in each_piece(step.pieces):
                for segment in step.readable.read(piece):
                    total += int(self._tokenizer.token_bytes[segment.targets[segment.targets != IGNORE]].sum())
        return total
