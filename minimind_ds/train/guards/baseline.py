"""The least that a model from random weights must do: predict its text better than the tokens' frequencies alone."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from minimind_ds.config.batch import IGNORE
from minimind_ds.data.sample.examples import Examples, Ids
from minimind_ds.data.sample.packing import each_piece
from minimind_ds.data.sample.sampler import Position, Sampler, Step
from minimind_ds.evaluation.validation import mean_sums
from minimind_ds.objectives.objective import LOSS
from minimind_ds.train.evaluator import Evaluator

COUNTED_ROWS, JUDGED_ROWS = 256, 32
MIN_VALIDATION_EXAMPLES = 10  # fewer would tell only of luck, so then the training data is judged


class Comparison(NamedTuple):
    """Two losses on the same targets."""

    model: float
    frequencies: float
    is_validation: bool

    def describe(self) -> str:
        """Returns a clause."""
        figure = f"its {'validation' if self.is_validation else 'training'} loss is {self.model:.2f}"
        return f"{figure}, and guessing each token by its frequency alone gives {self.frequencies:.2f}"


def _first_rows(examples: Examples, count: int) -> Step:
    return Sampler(examples, seed=0).step(Position(), count)


def _targets(step: Step) -> Ids:
    targets = np.concatenate([one.targets for piece in each_piece(step.pieces) for one in step.readable.read(piece)])
    return targets[targets != IGNORE]


def beside_frequencies(evaluator: Evaluator) -> Comparison:
    """Returns the losses for the engine's weights. Every rank calls it."""
    train, valid = evaluator.data.sources[0].train, evaluator.data.valid
    examples = valid if valid and valid.count >= MIN_VALIDATION_EXAMPLES else train
    judged, rows = _first_rows(examples, JUDGED_ROWS), evaluator.memory.size.micro_batch_size
    means = mean_sums(
        evaluator.model_copy(), evaluator.objective, [judged], evaluator.cluster, rows, evaluator.config.precision
    )
    loss = evaluator.objective.validation_metrics(means, examples)[LOSS]  # the cross-entropy, also with a teacher
    # One is added to each count, so that no token is impossible.
    counts = np.bincount(_targets(_first_rows(train, COUNTED_ROWS)), minlength=evaluator.tokenizer.size) + 1
    return Comparison(loss, float(-np.log(counts[_targets(judged)] / counts.sum()).mean()), examples is valid)
