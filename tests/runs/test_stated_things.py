"""What a user states has the effect that it seems to have, or is refused."""

import json
from pathlib import Path

import pytest
import torch
from helpers import parsed, resolved, saved_steps, train

from minimind_ds import TrainSettings, hub, run_training
from minimind_ds.errors import InputError
from minimind_ds.model.hf_config import to_config
from minimind_ds.model.presets import PRESETS
from minimind_ds.rewards import answer
from minimind_ds.runs.merge import merge, of_call
from minimind_ds.runtime.cards import find_card
from minimind_ds.terminal import masked


@pytest.mark.parametrize(
    "line",
    [
        "train --data a.jsonl --out az://bucket/run",
        "train --data a.jsonl --out hf://me/run",
        "train --data a.jsonl --out run --cache-dir gs://bucket/cache",
        "train --data ftp://host/a.jsonl --out run",
        "train --data a.jsonl --out run --init-from oss://bucket/run",
        "train --data a.jsonl --out run --deepspeed-config https://example.org/ds.json",
        "clean a.jsonl --out S3://bucket/cleaned",
        "generate run --data a.jsonl --out s3://bucket/replies.jsonl",
        "report run --out s3://bucket/report.html",
        "demo --out s3://bucket/run",
        "bench --out s3://bucket/results",
    ],
)
def test_an_address_is_never_a_local_path(line):
    with pytest.raises(InputError, match=r"://.* is an address"):
        parsed(line)


def test_nor_from_python_or_a_settings_file(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("flags.toml").write_text('out = "az://bucket/run"')
    for stated in ({"out": "az://bucket/run"}, {"settings": "flags.toml"}):
        with pytest.raises(InputError, match="is an address"):
            run_training(TrainSettings(data=corpus, **stated))
    assert [path.name for path in tmp_path.iterdir()] == ["flags.toml"]


@pytest.mark.parametrize(
    ("typed", "meant"), [("500", 500), ("2k", 2000), ("2M", 2_000_000), ("2m", "120s"), ("90s", "90s"), ("1h", "3600s")]
)
def test_save_every_takes_steps_or_a_time(typed, meant):
    assert merge(of_call(parsed(f"train --save-every {typed}"))).settings.save_every == meant


@pytest.mark.parametrize("flag", ["steps", "eval-every", "stop-after"])
def test_no_count_of_steps_takes_a_time(flag):
    with pytest.raises(InputError, match="no time"):
        parsed(f"train --{flag} 2m")


def test_a_run_saves_by_the_clock_and_remembers_that(corpus, tmp_path):
    train(corpus, tmp_path, steps=6, save_every="0.000001s", stop_after=3)
    train(corpus, tmp_path)
    assert saved_steps(tmp_path) == [4, 5, 6]


def test_one_template_does_not_cancel_the_other(tmp_path):
    (tmp_path / "flags.toml").write_text('reply_template = "{gold}"\nreward = "answer"')
    settings = merge(of_call(parsed(f"train --settings {tmp_path}/flags.toml --prompt-template {{q}}"))).settings
    assert (settings.prompt_template, settings.reply_template) == ("{q}", "{gold}")
    assert (
        merge(of_call(parsed(f"train --settings {tmp_path}/flags.toml --text-field a"))).settings.reply_template is None
    )


def new_model(corpus, folder, preset="tiny", **keys):
    (folder / "config.json").write_text(json.dumps(to_config(PRESETS[preset]) | keys))
    return resolved(corpus, folder / "run", model=folder / "config.json", steps=1)


@pytest.mark.parametrize("key", ["attention_dropout", "attn_output_gate", "sliding_window", "num_experts"])
def test_a_key_that_would_have_no_effect_is_refused(corpus, tmp_path, key):
    with pytest.raises(InputError, match=f"{key}=2 would have no effect"):
        new_model(corpus, tmp_path, **{key: 2})


@pytest.mark.parametrize("preset", ["tiny", "tiny-moe"])
def test_the_initializer_range_is_applied_and_all_that_transformers_writes_is_taken(corpus, tmp_path, preset):
    transformers = pytest.importorskip("transformers")
    usual = new_model(corpus, tmp_path, preset).first_weights()
    written = json.loads(transformers.AutoConfig.from_pretrained(tmp_path).to_json_string())
    wide = new_model(corpus, tmp_path, preset, **written | {"initializer_range": 0.5}).first_weights()
    for name, tensor in usual.items():
        assert torch.allclose(wide[name], tensor * (1 if "norm" in name else 25)), name


def test_a_folder_named_like_an_owner_hides_no_model_on_the_hub(tmp_path, monkeypatch, trained_run):
    monkeypatch.chdir(tmp_path)
    for folder in ("Qwen", "runs"):
        Path(folder).mkdir()
    Path("runs/first").symlink_to(trained_run)
    assert hub.is_hub_name("Qwen/Qwen3-0.6B") and not hub.is_hub_name("runs/frist")


@pytest.mark.parametrize(
    ("name", "gib"),
    [("a100", 40), ("a100-80gb", 80), ("v100-32gb", 32), ("NVIDIA A100-SXM4-80GB", 80), ("NVIDIA H100 80GB HBM3", 80)],
)
def test_a_cards_stated_memory_counts(name, gib):
    assert find_card(name).memory_gib == gib


def test_a_column_may_have_any_name():
    assert answer(["4"], answer=["4"], needed=["a pen"]) == [1.0]


def test_a_records_key_is_no_secret(monkeypatch):
    for name, value in {"DATA_KEY": "content", "MY_API_KEY": "letmein", "HF_TOKEN": "a1b2c3d4"}.items():
        monkeypatch.setenv(name, value)
    assert masked("no 'content' with letmein or a1b2c3d4") == "no 'content' with *** or ***"
