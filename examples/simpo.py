"""SimPO (Meng et al., 2024) as an objective of one's own: python examples/simpo.py PAIRS MODEL OUT"""

import sys
from dataclasses import dataclass

import torch.nn.functional as F

from minimind_ds import Objective, TrainSettings, Watch, run_training, target_log_probabilities


@dataclass
class SimPO(Objective):
    """A reply's reward is its mean log-probability, so no reference model is needed."""

    beta: float = 2.0
    margin: float = 1.0

    name = "SimPO"
    data_kinds = ("pairs",)
    # The loss can fall while the model is ruined, so the guards judge it by the chosen replies.
    watch = Watch("chosen_loss", "loss on the chosen replies", tolerance=0.1)
    grad_norm_warning = 100.0

    def sums(self, model, batch):
        """Sums over this micro-batch's pairs. The run divides them by the whole step's number of pairs."""
        means = batch.sum_by_segment(target_log_probabilities(model, batch)) / batch.targets_by_segment
        chosen, rejected = means[0::2], means[1::2]
        is_pair = batch.segment_weights[0::2] != 0  # the others are filler
        losses = -F.logsigmoid(self.beta * (chosen - rejected) - self.margin)
        return {
            "loss": (losses * is_pair).sum(),
            "accuracy": (chosen > rejected).float().sum(),
            "chosen_loss": -chosen.sum(),
        }


if __name__ == "__main__":
    pairs, model, out = (word for word in sys.argv[1:] if not word.startswith("--local_rank"))
    result = run_training(TrainSettings(data=pairs, init_from=model, out=out), objective=SimPO())
    print(result.status, "at step", result.step)
