"""Another objective, with all that the interface allows, inherits what the loop promises."""

from dataclasses import replace
from pathlib import Path

import pytest
from helpers import metrics, on_ranks, train

from minimind_ds.checks import check_worker
from minimind_ds.model.attention import DocumentBounds
from minimind_ds.objectives.objective import Objective

OPTIONS = {"steps": 2, "save_every": 1, "tokens_per_step": 256}


class QuietStates(Objective):
    """The mean square of the first hidden unit, over every second row of a step."""

    name = "quiet states"

    def prepare(self, step, policy):
        assert policy().shape.layers == 2
        rows = step.rows[::2]
        return replace(step, rows=rows, targets=sum(int(step.examples.targets_of(row).sum()) for row in rows))

    def denominator(self, step):
        return len(step.rows)

    def sums(self, model, batch):
        hidden = model(batch.inputs, DocumentBounds(batch.positions, batch.offsets))
        loss = (model.lm_head(hidden)[:, :, 0].square() * ~batch.is_padding).sum()
        return {"loss": loss, "row_length": batch.row_lengths.sum()}


def train_quietly(corpus, out, **changes):
    train(corpus, out, QuietStates(), **OPTIONS, **changes)
    return check_worker.first_step_errors(Path(out), QuietStates())


def other_layouts(corpus, folder):
    for stage in (2, 3):
        options = {"deepspeed_config": f"zero{stage}.json", "batching": "bucketed", "micro_batch_size": 1}
        assert train_quietly(corpus, Path(folder) / str(stage), **options).gradient < 1e-5


def test_its_update_and_metrics_are_the_same_on_any_split(corpus, tmp_path):
    assert train_quietly(corpus, tmp_path / "one").gradient < 1e-5
    on_ranks(2, other_layouts, corpus, tmp_path)
    for record in metrics(tmp_path / "one"):
        assert record["row_length"] == record["tokens"] / 4
    for stage in ("2", "3"):
        for key in ("loss", "row_length", "grad_norm"):
            assert metrics(tmp_path / stage, key) == pytest.approx(metrics(tmp_path / "one", key), rel=1e-4)
    assert metrics(tmp_path / "one")[-1]["valid_row_length"] > 0
