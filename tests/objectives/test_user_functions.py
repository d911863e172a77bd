"""A user's reward function runs as it does under TRL, and can neither lose a run nor hang it."""

import shutil
import signal
from pathlib import Path

import pytest
from helpers import CLI, environment, flags, metrics, saved_steps, started, train, wait_for
from stages import stage_flags

from minimind_ds.errors import RunError
from minimind_ds.objectives.episodes import advantages
from minimind_ds.run_files import read_run

FILE = Path(__file__).with_name("user_rewards.py")


@pytest.fixture
def rewarded(stage_files):
    return lambda name, file=FILE: stage_flags("grpo", stage_files) | {"reward": f"{file}:{name}", "kl_weight": None}


def test_they_give_what_the_plain_one_gives(rewarded, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("plain", "changes_folder", "ends_a_child", "uses_a_pool", "is_async", "by_progress"):
        train(out=name, **rewarded(name))
        assert (tmp_path / name / "model/model.safetensors").is_file()
        assert metrics(name, "grad_norm") == metrics("plain", "grad_norm") != [0, 0]
    assert metrics("by_progress", "metric/progress") == [0, 0.5]


def test_a_reply_without_a_score_is_left_out_of_its_group(rewarded, tmp_path):
    assert advantages([None, 1.0, 3.0]) == pytest.approx([0, -(0.5**0.5), 0.5**0.5], abs=1e-3)
    train(out=tmp_path, **rewarded("abstains") | {"stop_after": 1})
    first = metrics(tmp_path)[0]
    assert (first["reward"], first["grad_norm"], first["unscored_share"]) == (-1, 0, pytest.approx(1 / 3))


@pytest.mark.parametrize(
    ("name", "message", "saved"),
    [
        ("overflows", "returned a number of 1,329 bits", [1]),
        ("crashes", "ended its process with status 3", [1]),
        (
            "wants_a_missing_column",
            "wants_a_missing_column cannot be called .missing a required argument: 'golden'",
            [],
        ),
    ],
)
def test_a_failure_saves_and_says_why(rewarded, tmp_path, name, message, saved):
    with pytest.raises(RunError, match=message):
        train(out=tmp_path, **rewarded(name))
    assert saved_steps(tmp_path) == saved


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_a_call_that_hangs(rewarded, tmp_path, number):
    command = [*CLI, "train", *flags(out=tmp_path / "run", **rewarded("hangs") | {"steps": 5})]
    with started(command, environment(HANGING_SIGN=tmp_path / "sign")) as process:
        wait_for((tmp_path / "sign").exists)
        process.send_signal(number)
        assert process.wait(60) == 75, process.output()
    assert saved_steps(tmp_path / "run") == [2]


def test_a_slow_call_is_named_and_the_time_limit_holds(rewarded, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HANGING_SIGN", str(tmp_path / "sign"))
    monkeypatch.setattr("minimind_ds.rewards.scoring.SLOW_CALL_SECONDS", 0.5)
    train(out=tmp_path / "run", **rewarded("hangs") | {"steps": 5, "stop_after": 2})
    assert train(out=tmp_path / "run", **rewarded("hangs") | {"steps": 5, "time_limit": 8}).status == "paused"
    assert "hangs, for the prompt at" in capsys.readouterr().err


def test_an_edited_file_starts_the_best_anew(rewarded, tmp_path, capsys):
    file = Path(shutil.copy(FILE, tmp_path))
    options = rewarded("plain", file) | {"eval_every": 1, "steps": 3}
    train(out=tmp_path / "run", **options, stop_after=2)
    file.write_text(file.read_text().replace("float(len(text) % 3)", "len(text) % 3 - 100.0"))
    train(out=tmp_path / "run", **options)
    assert "a reward or a tool has changed" in capsys.readouterr().out
    run = read_run(tmp_path / "run")
    assert (run["best_step"], run["worse"]) == (3, False)
