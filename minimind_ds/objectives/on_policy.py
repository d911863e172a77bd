"""On-policy distillation (Agarwal et al., 2024): the student writes, and learns what its teacher makes of each token.

So it is corrected where it really goes wrong, which fixed text never shows.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from minimind_ds.config.batch import IGNORE
from minimind_ds.data.sample.collate import MicroBatch
from minimind_ds.data.sample.examples import Examples
from minimind_ds.data.sample.sampler import Step
from minimind_ds.model.transformer import Transformer
from minimind_ds.objectives.episodes import BY_REWARD, OnRollouts, policy_gradient_loss
from minimind_ds.objectives.frozen import SeparateModel
from minimind_ds.objectives.log_probabilities import kl_divergence, states_at_targets
from minimind_ds.objectives.objective import LOSS, Metrics, Policy, RunContext, Trouble, Watch
from minimind_ds.run_files import MIN_STEPS_TO_JUDGE, Columns, early_and_late, series

BY_DIVERGENCE = Watch("kl", "KL divergence from the teacher")
OF_REWARDS = ("reward", "reward_deviation", "varied_groups", "unscored_share")


@dataclass(kw_only=True)
class OnPolicyDistillation(OnRollouts):
    """The mean over a step's reply tokens of KL(student || teacher), plus GRPO's loss if there is a reward."""

    teacher: str
    group_size: int = 0  # unless it is given, 1; or GRPO's, where rewards are compared

    name = "on-policy distillation"
    inputs = (*OnRollouts.inputs, "teacher")
    grad_norm_warning = 100.0  # a few wrong tokens carry all of the loss

    def __post_init__(self) -> None:
        self.group_size = self.group_size or (OnRollouts.group_size if self.reward else 1)

    @property
    def watch(self) -> Watch:  # type: ignore[override]
        return BY_REWARD if self.reward else BY_DIVERGENCE

    @property
    def teacher_name(self) -> str:
        return self.teacher

    def begin(self, run: RunContext) -> None:
        super().begin(run)
        assert isinstance(run.frozen, SeparateModel)
        self._teacher = run.frozen
        self._known_tokens = run.tokenizer.size

    def prepare(self, step: Step, policy: Policy) -> Step:
        step = super().prepare(step, policy)
        metrics = {name: value for name, value in step.metrics.items() if self.reward or name not in OF_REWARDS}
        return replace(step, metrics=metrics)

    def sums(self, model: Transformer, batch: MicroBatch) -> dict[str, Tensor]:
        _, teacher_states = self._teacher.at_targets(model, batch)
        states = states_at_targets(model, batch)
        kl, by_policy = model.lm_head(states, batch.targets, self._both_terms, teacher_states).unbind(1)
        return {LOSS: kl.sum() + policy_gradient_loss(by_policy, batch)[0], "kl": kl.sum()}

    def _both_terms(self, logits: Tensor, targets: Tensor, teacher_states: Tensor) -> Tensor:
        """[tokens, 2], for one chunk: the divergence, and the log-probability with which the token was sampled."""
        logits = logits[:, : self._known_tokens]  # either model may have more rows, which stand for no text
        with torch.no_grad():
            teacher = self._teacher.model.lm_head(teacher_states)[:, : self._known_tokens].log_softmax(-1)
        student = logits.log_softmax(-1)
        as_sampled = student if self.temperature == 1 else (logits / self.temperature).log_softmax(-1)
        terms = [
            kl_divergence(student, teacher, targets),
            as_sampled.gather(1, targets.clamp(min=0)[:, None])[:, 0],
        ]
        return torch.stack(terms, dim=1) * (targets != IGNORE)[:, None]

    def trial_loss(self, model: Transformer, batch: MicroBatch) -> Tensor:
        known = self._known_tokens
        table = batch.target_table.clone()
        table[1] = torch.where(batch.targets == IGNORE, IGNORE, batch.targets % known)
        return super().trial_loss(model, batch._replace(inputs=batch.inputs % known, target_table=table))

    def validation_metrics(self, means: dict[str, float], examples: Examples) -> dict[str, float]:
        """The validation loss is the divergence or, with a reward, minus that."""
        return means | {LOSS: self.watch.signed_metric(means)}

    def describe(self) -> str:
        return f" from {self.teacher}{self._settings_in_words()}"

    def headline(self, metrics: Metrics) -> list[str]:
        return [f"KL {metrics['kl']:.4f}", *super().headline(metrics)]

    def describe_best(self, loss: float) -> str:
        return f"reward, {-loss:.3f}" if self.reward else f"KL divergence, {loss:.4f}"

    @classmethod
    def troubles(cls, metrics: Columns) -> Iterator[Trouble]:
        early, late = early_and_late(divergences := series(metrics, "kl"))
        if len(divergences) >= MIN_STEPS_TO_JUDGE and late >= early:
            yield (
                "Not nearing the teacher",
                f"The KL divergence went from {early:.3f} to {late:.3f}. If it jumps about, lower --lr; if it is flat, "
                "raise it, or fine-tune on the teacher's replies first.",
            )
