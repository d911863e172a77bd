"""Runs that released versions stopped at step 3 go on with the losses that those versions gave."""

import json
import shutil

import pytest
from helpers import ROOT, metrics, train

from minimind_ds import TrainSettings, run_training
from minimind_ds.model.folder import open_model


def test_a_checkpoint_and_store_of_format_1_resume(tmp_path):
    fixtures = ROOT / "tests/fixtures/format-1"
    shutil.copytree(fixtures / "run", tmp_path / "run")
    assert open_model(tmp_path / "run").weights()
    train(fixtures / "store", tmp_path / "run", model=None, resume="require")
    expected = json.loads((fixtures / "losses.json").read_text())
    assert metrics(tmp_path / "run", "loss") == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["chat", "two-ranks"])
def test_runs_of_format_1_resume_from_their_raw_files(tmp_path, name):
    fixture = shutil.copytree(ROOT / "tests/fixtures/format-1" / name, tmp_path / name)
    train(fixture / "data.jsonl", fixture / "run", model=None, max_seq_len=None, resume="require")
    expected = json.loads((fixture / "losses.json").read_text())
    assert metrics(fixture / "run", "loss") == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", ["experts", "mixture", "lora", "dpo", "grpo"])
def test_runs_of_format_2_resume(tmp_path, monkeypatch, name):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/format-2", tmp_path / "copy", symlinks=True))
    assert open_model(name).weights()
    assert run_training(TrainSettings(out=name, resume="require")).status == "finished"
    expected = json.loads((tmp_path / "copy/expected.json").read_text())[name]
    assert metrics(name)[-1]["valid_loss"] == pytest.approx(expected.pop("valid_loss"), abs=1e-5)
    for key, values in expected.items():
        assert metrics(name, key) == pytest.approx(values, rel=1e-5, abs=1e-5), key
