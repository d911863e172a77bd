"""Group relative policy optimisation (GRPO; Shao et al., 2024), with one update for each batch of rollouts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from minimind_ds.data.sample.collate import MicroBatch
from minimind_ds.data.sample.examples import Examples
from minimind_ds.model.transformer import Transformer
from minimind_ds.objectives.episodes import BY_REWARD, OnRollouts, policy_gradient_loss
from minimind_ds.objectives.log_probabilities import states_at_targets
from minimind_ds.objectives.objective import LOSS, Metrics, Trouble
from minimind_ds.run_files import MIN_STEPS_TO_JUDGE, Columns, early_and_late, series

COLLAPSED_ENTROPY = 0.01  # nats a token
MIN_VARIED_GROUPS = 0.1


@dataclass
class GRPO(OnRollouts):
    """The mean over a step's reply tokens of -advantage x probability ratio + kl_weight x KL(policy || reference)."""

    kl_weight: float = 0.0

    name = "GRPO"
    watch = BY_REWARD

    @property
    def has_reference(self) -> bool:
        return self.kl_weight > 0

    def sums(self, model: Transformer, batch: MicroBatch) -> dict[str, Tensor]:
        temperature = self.temperature  # the policy is the model as it was sampled
        by_reference = self.frozen.log_probabilities(model, batch, temperature) if self.frozen else None
        states = states_at_targets(model, batch)
        by_policy = model.lm_head.log_probabilities(states, batch.targets, temperature)
        loss, ratios = policy_gradient_loss(by_policy, batch)
        sums = {LOSS: loss}
        if by_reference is not None:
            difference = by_reference - by_policy
            # Schulman's estimate, which is never negative. The ratio makes its gradient unbiased too, as in TRL.
            sums["kl"] = (ratios * (difference.exp() - difference - 1)).sum()
            sums[LOSS] = sums[LOSS] + self.kl_weight * sums["kl"]
        return sums

    def validation_metrics(self, means: dict[str, float], examples: Examples) -> dict[str, float]:
        """The validation loss is minus the reward, so that the best step is the one with the highest."""
        return means | {LOSS: -means["reward"]}

    def describe(self) -> str:
        penalty = f" with a KL weight of {self.kl_weight:g}" if self.kl_weight else ""
        return f", by GRPO{penalty}{self._settings_in_words()}"

    def describe_best(self, loss: float) -> str:
        return f"reward, {-loss:.3f}"

    def step_warning(self, metrics: Metrics) -> str | None:
        if metrics["varied_groups"]:
            return None
        cause = "If that lasts, the prompts are too hard or too easy, or --max-new-tokens is too low."
        if metrics["cut_share"] == 1:
            cause = "Every reply was cut off, and the built-in rewards pay none that is. Raise --max-new-tokens."
        elif metrics["entropy"] < COLLAPSED_ENTROPY:
            cause = (
                "The model writes the same reply every time. If it did so from the start, a higher --temperature lets "
                "it explore. If its replies got worse, it has collapsed: lower --lr."
            )
        return f"no group's rewards differ (their mean is {metrics['reward']:.3g}), so it teaches nothing. {cause}"

    @classmethod
    def troubles(cls, metrics: Columns) -> Iterator[Trouble]:
        rewards = series(metrics, "reward")
        if len(rewards) < MIN_STEPS_TO_JUDGE:
            return
        early, late = early_and_late(rewards)
        if late <= early:
            yield (
                "Reward not rising",
                f"The reward went from {early:.3f} to {late:.3f}. If it fell, lower --lr or set --kl-weight; if it is "
                "flat, raise --lr, and read the sample replies.",
            )
        _, share = early_and_late(series(metrics, "varied_groups"))
        if share < MIN_VARIED_GROUPS:
            yield (
                "Little left to learn from",
                f"The rewards differ in only {share:.0%} of the groups, and the others teach nothing. Use prompts that "
                "the model gets right only sometimes, or raise --group-size or --temperature.",
            )
