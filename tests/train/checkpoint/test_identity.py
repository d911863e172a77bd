import json

import pytest
from helpers import ROOT

from minimind_ds.job.identity import RunIdentity


@pytest.mark.parametrize(("run", "architecture"), [("run", "llama"), ("two-ranks/run", "qwen3")])
def test_format_1_gets_defaults_and_keeps_its_keys(run, architecture):
    path = ROOT / "tests/fixtures/format-1" / run / "checkpoints/step-3/state.json"
    saved = json.loads(path.read_text())["state"]["identity"]
    identity = RunIdentity.model_validate(saved)
    assert (identity.shape.architecture, identity.objective) == (architecture, "next token")
    assert identity.model_dump() == saved | {
        "model architecture": architecture,
        "objective": "next token",
        "reader_version": 1,
        "data_order": 1,
        "data_weights": [],
        "method": {},
    }
    assert RunIdentity.model_validate(identity.model_dump(mode="json")) == identity
