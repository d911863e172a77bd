"""The model card, and `export --out hf://OWNER/NAME` through the hub's real client."""

import pytest
from helpers import metrics
from huggingface_hub import ModelCard
from loopback_hub import TOKEN

from minimind_ds.errors import InputError


def test_the_card_tells_of_every_stage_and_of_no_path(stage_files, tmp_path, cli):
    cli("export", stage_files / "chat", "--out", tmp_path / "mine")
    card = ModelCard.load(tmp_path / "mine/README.md")
    assert card.data.library_name == "transformers" and "from random weights" in card.text
    rows = [line.split(" | ") for line in card.text.splitlines() if line.startswith("| ")][1:]
    assert [row[0] for row in rows] == ["| pretraining", "| fine-tuning"]
    for row, run in zip(rows, ("pretrained", "chat"), strict=True):
        steps = metrics(stage_files / run)[: int(row[1])]
        assert (
            row[2] == f"{sum(step['tokens'] for step in steps):,}" and f"loss {steps[-1]['valid_loss']:.4g}" in row[3]
        )
    for name in ("README.md", "config.json"):
        assert not any(word in (tmp_path / "mine" / name).read_text() for word in (tmp_path.parts[2], "mine", "jsonl"))


def test_an_upload_is_private_unless_it_is_asked_not_to_be(hub, stage_files, tmp_path, cli, monkeypatch):
    export = ["export", stage_files / "chat", "--out"]
    for token, message in (("", "needs a token"), ("hf_other", "may not write to me/a")):
        monkeypatch.setenv("HF_TOKEN", token)
        with pytest.raises(InputError, match=message):
            cli(*export, "hf://me/a")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert "which is private" in cli(*export, "hf://me/a") and "which is public" in cli(
        *export, "hf://me/b", "--public"
    )
    assert [model["private"] for model in hub.models.values()] == [True, False]
    cli(*export, tmp_path / "local")
    files = hub.models["me/a"]["files"]
    files["README.md"] = files["README.md"].replace(b"me/a", b"THIS_FOLDER")
    assert files == {file.name: file.read_bytes() for file in (tmp_path / "local").iterdir()}

    hub.models["me/b"]["files"].clear()
    with pytest.raises(InputError, match="exists and is public"):
        cli(*export, "hf://me/b")
    assert hub.models["me/b"]["files"] == {}
    monkeypatch.setenv("HF_ENDPOINT", "https://mirror.invalid")
    with pytest.raises(InputError, match="names a mirror"):
        cli(*export, "hf://me/a")
