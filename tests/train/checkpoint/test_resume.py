import json
from pathlib import Path

import pytest
from filelock import FileLock
from helpers import (
    SEED,
    ds_json,
    metrics,
    on_ranks,
    resolved,
    same_weights,
    saved_steps,
    sentences,
    status,
    train,
    write_jsonl,
)

from minimind_ds.data.sample import packing
from minimind_ds.errors import InputError, RunError
from minimind_ds.runtime.device import EMULATE_PRECISION
from minimind_ds.train.checkpoint import folders as checkpoint

TWO_EPOCHS = {"epochs": 2, "tokens_per_step": 2048, "micro_batch_size": 32, "eval_every": 2}
SIX_STEPS = {"steps": 6, "tokens_per_step": 12 * 32, "lr": 1e-2}


def last_checkpoint(out):
    folder = Path(out) / f"checkpoints/step-{saved_steps(out)[-1]}"
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "adamw"},
        {"optimizer": "muon"},
        {"deepspeed_config": "zero3.json"},
        {"deepspeed_config": "zero2_offload.json"},
        {"precision": "bf16", "tokens_per_step": 4096},
    ],
    ids=str,
)
def test_stopping_mid_epoch_and_at_its_edge_ends_in_an_identical_checkpoint(corpus, tmp_path, options):
    options = TWO_EPOCHS | options
    steps = train(corpus, tmp_path / "whole", **options).step
    for stop in (1, steps // 2):
        assert train(corpus, tmp_path / "parts", stop_after=stop, **options).status == "stopped"
    assert checkpoint.read_checkpoint(tmp_path / f"parts/checkpoints/step-{steps // 2}").state.position == (1, 0, 0)
    assert train(corpus, tmp_path / "parts", **options).status == "finished"
    assert last_checkpoint(tmp_path / "parts") == last_checkpoint(tmp_path / "whole")
    assert metrics(tmp_path / "parts", "step") == list(range(1, steps + 1))
    assert metrics(tmp_path / "parts", "loss") == metrics(tmp_path / "whole", "loss")


@pytest.mark.parametrize(
    "section", [{"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "initial_scale_power": 20}}]
)
@pytest.mark.parametrize("stage", [2, 3])
def test_16_bit_weights_and_the_loss_scale_resume_exactly(corpus, tmp_path, monkeypatch, section, stage):
    monkeypatch.setenv(EMULATE_PRECISION, "1")
    options = {"deepspeed_config": ds_json(tmp_path / "ds.json", stage, **section), "precision": None, "steps": 8}
    train(corpus, tmp_path / "whole", micro_batch_size=2, **options)
    for stop in (2, 7, None):
        train(corpus, tmp_path / "parts", micro_batch_size=2, stop_after=stop, **options)
    assert last_checkpoint(tmp_path / "parts") == last_checkpoint(tmp_path / "whole")
    assert metrics(tmp_path / "whole")[-1]["grad_norm"]


def continue_on_other_layouts(corpus, folder, stops):
    for optimizer in ("adamw", "muon"):
        for stop, file, micro in stops:
            options = {"deepspeed_config": file, "micro_batch_size": micro, "stop_after": stop}
            train(corpus, Path(folder) / optimizer, steps=6, **options)


def test_other_ranks_micro_batches_and_stages_give_the_same_losses(corpus, tmp_path):
    for optimizer in ("adamw", "muon"):
        train(corpus, tmp_path / f"whole-{optimizer}", optimizer=optimizer, **SIX_STEPS)
        train(corpus, tmp_path / optimizer, optimizer=optimizer, stop_after=1, **SIX_STEPS)
    stops = [(2, "zero3.json", 1), (3, "zero2_offload.json", 3), (4, "zero1.json", 8), (5, "zero2.json", 2)]
    on_ranks(3, continue_on_other_layouts, corpus, tmp_path, stops)
    continue_on_other_layouts(corpus, tmp_path, [(None, "zero2.json", 5)])
    for optimizer in ("adamw", "muon"):
        moved, whole = tmp_path / optimizer, tmp_path / f"whole-{optimizer}"
        assert metrics(moved, "tokens") == metrics(whole, "tokens")
        assert metrics(moved, "loss") == pytest.approx(metrics(whole, "loss"), abs=1e-4)
        assert metrics(moved)[-1]["valid_loss"] == pytest.approx(metrics(whole)[-1]["valid_loss"], abs=1e-4)


@pytest.fixture
def stopped(corpus, tmp_path):
    train(corpus, tmp_path / "run", stop_after=3, save_every=1, **SIX_STEPS)
    return tmp_path / "run"


def test_what_would_change_the_run_is_refused_by_name(corpus, stopped, tmp_path, byte_level_tokenizer, monkeypatch):
    byte_level_tokenizer.save(tmp_path)
    before = {file: file.read_bytes() for file in stopped.rglob("*") if file.is_file()}
    changes = {
        "other.jsonl is not what the run began with": {
            "data": write_jsonl(tmp_path / "other.jsonl", sentences(200, seed=1))
        },
        "tokenizer was": {"tokenizer": tmp_path},
        "model hidden_size was 32 and is now 128": {"model": "demo"},
        f"seed was {SEED} and is now {SEED + 1}": {"seed": SEED + 1},
        "max_seq_len was 32 and is now 64": {"max_seq_len": 64},
        "optimizer was": {"optimizer": "adamw"},
    }
    for message, change in changes.items():
        with pytest.raises(InputError, match=message):
            resolved(**{"data": corpus, "out": stopped, **SIX_STEPS, **change})
    monkeypatch.setattr(packing, "permuted", lambda places, *key: places)
    with pytest.raises(InputError, match="plan"):
        train(corpus, stopped, **SIX_STEPS)
    assert {file: file.read_bytes() for file in before} == before


def test_a_forgotten_flag_is_named_and_the_data_is_not_blamed(chats, stage_files, tmp_path, capsys):
    base = {"init_from": stage_files / "chat", "model": None}
    train(chats, tmp_path / "random", steps=1, max_seq_len=96)
    assert "trains random weights" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"began from random weights, and --init-from is new.* with another --out\.$"):
        train(chats, tmp_path / "random", steps=1, max_seq_len=96, **base)

    train(chats, tmp_path / "chat", steps=1, max_seq_len=96, **base)
    assert "random weights" not in capsys.readouterr().err
    with pytest.raises(InputError, match=r": objective was next token and is now GRPO\. .* with another --out\.$"):
        train(chats, tmp_path / "chat", steps=1, max_seq_len=96, reward=["think"], max_new_tokens=4, **base)


def test_length_rate_and_step_size_may_change_and_are_logged(corpus, stopped):
    train(corpus, stopped, steps=5, lr=1e-3, tokens_per_step=64)
    assert max(metrics(stopped, "tokens")[3:]) <= 64
    assert "lr 0.01 -> 0.001; length in steps 6 -> 5; rows a step 12 -> 2" in (stopped / "events.jsonl").read_text()


def test_a_finished_run_says_so_and_can_be_made_longer(corpus, stopped, capsys):
    train(corpus, stopped, **SIX_STEPS)
    assert train(corpus, stopped, **SIX_STEPS).status == "finished"
    assert "already finished" in capsys.readouterr().out
    other = write_jsonl(stopped.parent / "valid.jsonl", ["the the"])
    for change in ({"lr": 1e-3}, {"tokens_per_step": 64}, {"steps": 4}, {"valid": other}):
        with pytest.raises(InputError, match="already finished, so this change would have no effect"):
            train(corpus, stopped, **SIX_STEPS | change)
    assert train(corpus, stopped, steps=8).step == 8


def test_a_folder_is_neither_shared_nor_overwritten(corpus, stopped, tmp_path):
    with FileLock(stopped / ".lock"), pytest.raises(InputError, match="another process"):
        train(corpus, stopped)
    (tmp_path / "thesis").mkdir()
    (tmp_path / "thesis/chapter.tex").write_text("mine")
    with pytest.raises(InputError, match="not a run folder"):
        train(corpus, tmp_path / "thesis")
    assert [file.name for file in (tmp_path / "thesis").iterdir()] == ["chapter.tex"]
    with pytest.raises(InputError, match="no checkpoint"):
        train(corpus, tmp_path / "new", resume="require")


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.safetensors", "state.json", "tokenizer.json"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(corpus, stopped, tmp_path, capsys, name):
    file = stopped / "checkpoints/step-3" / name
    data = bytearray(file.read_bytes())
    data[-20] ^= 1
    file.write_bytes(data)
    with (stopped / "metrics.jsonl").open("a") as log:
        log.write('{"step": 4, "lo')
    train(corpus, stopped, **SIX_STEPS)
    assert "is damaged" in capsys.readouterr().err
    train(corpus, tmp_path / "whole", **SIX_STEPS)
    assert same_weights(stopped, tmp_path / "whole")
    assert [json.loads(line)["step"] for line in (stopped / "metrics.jsonl").open()] == [1, 2, 3, 4, 5, 6]


def test_with_no_whole_checkpoint_nothing_is_started_over(corpus, stopped):
    for file in stopped.glob("checkpoints/*/model.safetensors"):
        file.write_bytes(b"")
    with pytest.raises(RunError, match="no checkpoint"):
        train(corpus, stopped, **SIX_STEPS)
    assert saved_steps(stopped) == [1, 2, 3]
    assert status(stopped) == "stopped"


def test_the_last_three_and_the_best_are_kept(corpus, tmp_path):
    unrelated = write_jsonl(tmp_path / "valid.jsonl", ["QZ#@ ~~ JKV %%%% ^^"] * 3)
    train(corpus, tmp_path / "run", valid=unrelated, steps=12, save_every=1, eval_every=1, lr=3e-2)
    losses = metrics(tmp_path / "run", "valid_loss")
    best = losses.index(min(losses)) + 1
    assert saved_steps(tmp_path / "run") == [best, 10, 11, 12]
    assert {file.suffix for file in tmp_path.glob("run/checkpoints/*/*")} == {".json", ".safetensors"}


def test_a_later_format_is_refused_not_set_aside(corpus, tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(checkpoint, "FORMAT_VERSION", 99)
        later.setattr("minimind_ds.runs.checkpoint.FORMAT_VERSION", 99)
        train(corpus, tmp_path, steps=2, stop_after=1)
    with pytest.raises(InputError, match="Upgrade"):
        train(corpus, tmp_path, steps=2)
