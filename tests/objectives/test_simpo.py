"""examples/simpo.py changes nothing in the package, and gets all that a built-in objective gets."""

import runpy
import sys
from pathlib import Path

import pytest
import torch.nn.functional as F
from helpers import ROOT, environment, metrics, on_ranks, run, same_weights, settings, train
from stages import stage_flags

from minimind_ds import run_training
from minimind_ds.checks.check_worker import first_step_errors
from minimind_ds.errors import InputError, RunError
from minimind_ds.run_files import read_run

EXAMPLE = ROOT / "examples/simpo.py"
SimPO = runpy.run_path(str(EXAMPLE))["SimPO"]


def options(files):
    return stage_flags("dpo", files) | {"steps": 4, "save_every": 1}


def on_other_layouts(files, folder):
    for zero, batching in ((1, "padded"), (2, "bucketed"), (3, "packed")):
        layout = {"deepspeed_config": f"zero{zero}.json", "batching": batching, "micro_batch_size": 1}
        train(out=Path(folder) / str(zero), objective=SimPO(), **options(files), **layout)


def test_the_same_update_on_any_layout(stage_files, tmp_path):
    train(out=tmp_path / "one", objective=SimPO(), **options(stage_files), stop_after=1)
    assert first_step_errors(tmp_path / "one", SimPO()).gradient < 1e-5
    train(out=tmp_path / "one", objective=SimPO(), **options(stage_files))
    on_ranks(2, on_other_layouts, stage_files, tmp_path)
    for zero in "123":
        for key in ("loss", "grad_norm", "chosen_loss"):
            assert metrics(tmp_path / zero, key) == pytest.approx(metrics(tmp_path / "one", key), rel=1e-4)


def test_it_resumes_exactly_and_only_as_itself(stage_files, tmp_path):
    train(out=tmp_path / "whole", objective=SimPO(), **options(stage_files))
    train(out=tmp_path / "parts", objective=SimPO(), **options(stage_files), stop_after=2)
    for other, message in ((SimPO(beta=3), "beta was 2.0 and is now 3"), (None, "objective was SimPO and is now DPO")):
        with pytest.raises(InputError, match=message):
            train(out=tmp_path / "parts", objective=other, **options(stage_files))
    train(out=tmp_path / "parts", objective=SimPO(), **options(stage_files))
    assert same_weights(tmp_path / "whole", tmp_path / "parts")


def test_the_guards_and_the_report(stage_files, tmp_path):
    with pytest.raises(RunError, match="loss on the chosen replies"):
        run_training(settings(out=tmp_path, **options(stage_files) | {"steps": 30, "lr": 3}), objective=SimPO())
    assert read_run(tmp_path)["objective_options"] == {"beta": 2, "margin": 1}
    page = (tmp_path / "report.html").read_text()
    assert "by SimPO: beta 2.0, margin 1.0" in page and "Failed" in page


def test_the_example_runs_as_it_stands(stage_files, tmp_path):
    assert len(EXAMPLE.read_text().splitlines()) < 50
    command = [sys.executable, EXAMPLE, stage_files / "pairs.jsonl", stage_files / "chat", tmp_path]
    assert "finished at step" in run(command, env=environment(TORCHDYNAMO_DISABLE=1)).stdout
    assert "<figcaption>accuracy" in (tmp_path / "report.html").read_text()
    assert read_run(tmp_path)["end"]["loss"] < read_run(tmp_path)["start"]["loss"]


class Impostor(SimPO):
    name = "DPO"


@pytest.mark.parametrize(
    ("objective", "changes", "message"),
    [
        (SimPO, {}, "takes an instance"),
        (Impostor(), {}, "name of a built-in objective"),
        (SimPO(beta=F.relu), {}, "saved as JSON"),
        (SimPO(), {"dpo_beta": 0.2}, "--dpo-beta is for DPO"),
        (SimPO(), {"data": "chats.jsonl"}, "holds conversations, and SimPO takes preference pairs"),
    ],
)
def test_refusals(stage_files, tmp_path, monkeypatch, objective, changes, message):
    monkeypatch.chdir(stage_files)
    with pytest.raises(InputError, match=message):
        train(out=tmp_path / "run", objective=objective, **options(stage_files) | changes)
