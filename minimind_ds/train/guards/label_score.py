"""How well a finished run labels rows, by the search that `generate` and `eval` use."""

from __future__ import annotations

import math
from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

import numpy as np

from minimind_ds.config.labels import folded_label
from minimind_ds.data.sample.examples import Conversations
from minimind_ds.data.sample.labels import LabelledRows, LabelTable, Tokens, prompt_and_reply
from minimind_ds.data.sample.validation import evenly_spaced
from minimind_ds.generation.calibration import Calibration
from minimind_ds.generation.choosing import LabelSearch
from minimind_ds.train.evaluator import Evaluator

MOST_VALIDATION_ROWS, JUDGED_TRAINING_ROWS = 2000, 300
MIN_ROWS_TO_JUDGE, MIN_ROWS_TO_CALIBRATE = 25, 50
Row = tuple[list[int], Tokens]  # a prompt, and its label


class LabelScore(NamedTuple):
    """A rare label counts as much as a common one, or a model that never gives it would look nearly perfect."""

    accuracy: float
    recalls: list[float]
    rows: int
    is_validation: bool  # else they were trained on
    calibration: Calibration | None

    @property
    def beats_guessing(self) -> bool:
        return math.fsum(self.recalls) > 1

    def describe(self) -> str:
        """Returns a clause."""
        rows = f"{self.rows:,} {'validation' if self.is_validation else 'training'} rows"
        return (
            f"it labels {self.accuracy:.1%} of {rows} rightly. Its balanced accuracy is {fmean(self.recalls):.1%}, "
            f"where always giving one label gets {1 / len(self.recalls):.1%}"
        )


def _rows_of(examples: Conversations, ids: list[int], table: LabelTable) -> list[Row]:
    """Keeps only rows with one of the table's labels, since --valid may be other data that measures forgetting."""
    store, labels = examples.store, dict(zip(map(folded_label, table.names), table.tokens, strict=True))
    exchanges = filter(None, (prompt_and_reply(store, example) for example in ids))
    named = ((prompt, folded_label(store.tokenizer.decode(list(reply[:-1])))) for prompt, reply in exchanges)
    return [(prompt, labels[name]) for prompt, name in named if name in labels and len(prompt) < examples.max_seq_len]


def _rows_to_judge(train: LabelledRows, valid: object) -> tuple[list[Row], bool]:
    """Returns validation rows if there are enough, and else training rows of each class; and which they are."""
    table = train.table
    if isinstance(valid, Conversations):
        ids = valid.ids(evenly_spaced(min(valid.count, MOST_VALIDATION_ROWS), valid.count)).tolist()
        rows = _rows_of(valid, ids, table)
        if len(rows) >= max(MIN_ROWS_TO_JUDGE, len(ids) / 2) and len({label for _, label in rows}) > 1:
            return rows, True
    trained, each = train.ids(np.arange(train.count)), max(1, JUDGED_TRAINING_ROWS // len(table.names))
    by_class = (trained[table.classes[trained] == number] for number in range(len(table.names)))
    ids = [example for own in by_class for example in own[evenly_spaced(min(each, len(own)), len(own))].tolist()]
    return _rows_of(train, ids, table), False


def label_score(evaluator: Evaluator, train: LabelledRows) -> LabelScore:
    """Scores the engine's weights. Every rank must call."""
    model = evaluator.model_copy()

    def score() -> LabelScore:
        rows, is_validation = _rows_to_judge(train, evaluator.data.valid)
        search = LabelSearch(model, evaluator.config.precision, train.table.tokens)
        scores, is_right, by_label = [], [], defaultdict(list)
        for place, chosen, log_probability in search.best(dict(enumerate(prompt for prompt, _ in rows))):
            scores.append(math.exp(log_probability))
            is_right.append(chosen == rows[place][1])
            by_label[rows[place][1]].append(is_right[-1])
        can_calibrate = is_validation and len(rows) >= MIN_ROWS_TO_CALIBRATE
        calibration = Calibration.fit(scores, is_right) if can_calibrate else None
        return LabelScore(fmean(is_right), list(map(fmean, by_label.values())), len(rows), is_validation, calibration)

    return evaluator.cluster.run_on_leader(score)
