import io
import json
import pty
import sys

import pytest
import torch
from helpers import CLI, environment, flags, metrics, run, sentences, train, write_jsonl

from minimind_ds.data.sample.sampler import Sampler
from minimind_ds.errors import InputError
from minimind_ds.model.folder import open_model
from minimind_ds.train.logs import trackers


def test_the_run_folder(trained_run):
    run, last = json.loads((trained_run / "run.json").read_text()), metrics(trained_run)[-1]
    assert (run["status"], run["format_version"], run["step"]) == ("finished", 1, 60)
    assert {"settings", "deepspeed_config", "versions", "data_fingerprint", "tokenizer_fingerprint"} < run.keys()
    assert all(
        last[key] > 0 for key in ("loss", "grad_norm", "lr", "tokens", "tokens_per_second", "fill", "memory_bytes")
    )
    held_out = [record["valid_loss"] for record in metrics(trained_run) if "valid_bits_per_byte" in record]
    assert len(held_out) == 3
    assert held_out[-1] < held_out[0] < 3


def test_an_epoch_trains_every_target_once_and_tokens_set_a_length(corpus, tmp_path, cli):
    train(corpus, tmp_path / "epoch", valid=corpus, epochs=1, tokens_per_step=2048)
    assert (
        sum(metrics(tmp_path / "epoch", "tokens"))
        == cli("eval", tmp_path / "epoch", "--data", corpus, "--json")["tokens"]
    )
    assert train(corpus, tmp_path / "tokens", tokens="1.2k", tokens_per_step=512).step == 3


def test_fine_tuning_lowers_the_held_out_loss_and_chats(trained_run, chats, tmp_path, cli, monkeypatch):
    before = cli("eval", trained_run, "--data", chats, "--max-seq-len", 128, "--json")
    train(
        chats,
        tmp_path,
        valid=chats,
        init_from=trained_run,
        model=None,
        max_seq_len=128,
        epochs=3,
        lr=1e-2,
        micro_batch_size=2,
    )
    assert sum(metrics(tmp_path, "tokens")) == 3 * before["tokens"]
    assert cli("eval", tmp_path, "--data", chats, "--json")["loss"] < 0.8 * before["loss"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("the model\n模型\n/clear\nthe model\n"))
    replies = cli("generate", tmp_path, "--temperature", 0, "--max-new-tokens", 20).splitlines()
    assert len(replies) == 3
    assert replies[0] == replies[2]


def test_another_tokenizer_than_the_first_weights_is_refused(trained_run, corpus, tmp_path, byte_level_tokenizer):
    byte_level_tokenizer.save(tmp_path)
    with pytest.raises(InputError, match="was trained with tokenizer"):
        train(corpus, tmp_path / "run", init_from=trained_run, tokenizer=tmp_path)


def test_the_target_perplexity_is_reported_and_can_end_the_run(corpus, tmp_path, capsys):
    options = {"steps": 100, "eval_every": 2, "lr": 4e-3, "target_perplexity": 50, "price_per_hour": 1}
    result = train(corpus, tmp_path, stop_at_target=True, **options)
    perplexities = [record["valid_perplexity"] for record in metrics(tmp_path) if "valid_loss" in record]
    assert result.status == "finished"
    assert perplexities[-1] <= 50 < min(perplexities[:-1])
    output = capsys.readouterr().out
    assert f"perplexity 50 reached at step {result.step}" in output
    assert " left  cost " in output


def test_a_data_folder_may_hold_the_held_out_file_and_the_run(tmp_path):
    write_jsonl(tmp_path / "train.jsonl", sentences(50))
    valid = write_jsonl(tmp_path / "valid.jsonl", sentences(20, seed=1))
    train(tmp_path, tmp_path / "run", valid=valid, steps=1)
    (tmp_path / "run/model/README.md").write_text("my model card")
    train(tmp_path, tmp_path / "run", valid=valid, steps=2)
    assert json.loads((tmp_path / "run/run.json").read_text())["summary"]["data"].startswith("50 documents")
    assert (tmp_path / "run/model/README.md").read_text() == "my model card"


def test_a_run_names_what_it_does_not_train_on(tmp_path, capsys):
    data = write_jsonl(tmp_path / "a.jsonl", [{"text": text, "id": 1} for text in sentences(50)])
    train(data, tmp_path / "run", steps=1)
    assert "'id' (50)" in capsys.readouterr().out
    assert json.loads((tmp_path / "run/run.json").read_text())["not_trained"]["fields"]["id"]["records"] == 50


def test_a_failure_while_prefetching_ends_the_run(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(Sampler, "step", lambda *arguments, **options: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(corpus, tmp_path)
    assert json.loads((tmp_path / "run.json").read_text())["status"] == "failed"


def test_the_share_of_flops_counts_the_prompts_too(stage_files, tmp_path, monkeypatch):
    monkeypatch.setattr("minimind_ds.train.assembly.Assembly._peak_flops", lambda self: 1.0)
    options = {"init_from": stage_files / "chat", "model": None, "max_seq_len": 96, "tokens_per_step": 384}
    train(stage_files / "chats.jsonl", tmp_path, steps=1, **options)
    (step,) = metrics(tmp_path)
    a_token = open_model(tmp_path).shape.flops_per_token(step["context"])
    computed = step["flops_share"] / a_token * step["tokens"] / step["tokens_per_second"]
    assert computed == pytest.approx(384 * step["fill"]) and computed > 1.5 * step["tokens"]


def test_tensorboard_continues_one_curve(corpus, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train(corpus, tmp_path, steps=5, stop_after=3, save_every=2, report_to=["tensorboard"], log_samples=True)
    (tmp_path / "checkpoints/step-3/state.json").unlink()  # as if killed after step 3
    train(corpus, tmp_path, steps=5, report_to=["tensorboard"])
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(point.step, point.value) for point in board.Scalars("loss")] == [
        (record["step"], pytest.approx(record["loss"])) for record in metrics(tmp_path)
    ]
    assert board.Tensors("sample/text_summary")


@pytest.mark.parametrize(
    ("name", "pattern"), [("wandb", "wandb/offline-run-*/*.wandb"), ("swanlab", "swanlab/run-*/*.swanlab")]
)
def test_hosted_trackers_offline_keep_one_run_across_a_resume(corpus, tmp_path, monkeypatch, capsys, name, pattern):
    client = pytest.importorskip(name)
    for variable, value in {
        "WANDB_MODE": "offline",
        "SWANLAB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
    }.items():
        monkeypatch.setenv(variable, value)
    monkeypatch.setenv("HOME", str(tmp_path))
    out = tmp_path / "run"
    for stop in (2, None):
        train(corpus, out, steps=4, stop_after=stop, report_to=[name])
    getattr(client, "teardown", lambda: None)()
    assert "turned off" not in capsys.readouterr().err
    logs, run_id = list(out.glob(pattern)), json.loads((out / "run.json").read_text())["id"]
    assert logs
    assert all(run_id in str(log) and b"grad_norm" in log.read_bytes() for log in logs)


def test_a_trackers_failure_never_stops_training(corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(trackers.TensorBoard, "log", lambda *arguments: 1 / 0)
    assert train(corpus, tmp_path, steps=3, report_to=["tensorboard"]).status == "finished"
    assert capsys.readouterr().err.count("tensorboard failed and is turned off") == 1


def test_a_sample_that_fails_never_ends_a_run(corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch, "searchsorted", lambda *arguments, **options: 1 / 0)
    assert train(corpus, tmp_path, steps=1, log_samples=True).status == "finished"
    assert "no sample at step 1 (ZeroDivisionError" in capsys.readouterr().err


def test_swanlab_without_a_login_fails_at_once_on_a_terminal(corpus, tmp_path):
    pytest.importorskip("swanlab")
    ours, theirs = pty.openpty()
    env = environment(HOME=tmp_path, SWANLAB_API_HOST="http://127.0.0.1:9", SWANLAB_WEB_HOST="http://127.0.0.1:9")
    command = [*CLI, "train", *flags(corpus, tmp_path / "run", steps=1, report_to=["swanlab"])]
    with open(ours), open(theirs):  # noqa: PTH123
        assert (
            "interactive prompts are disabled"
            in run(command, env=env, stdin=theirs, stdout=theirs, cwd=tmp_path).stdout
        )
