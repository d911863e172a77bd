"""Real processes and real signals."""

import os
import pty
import signal
import socket
import sys

import pytest
from helpers import (
    SCRIPT,
    environment,
    flags,
    metrics,
    same_weights,
    saved_steps,
    started,
    started_ranks,
    status,
    train,
    wait_for_step,
)

from minimind_ds.runtime.heartbeat import PATIENCE_VARIABLE
from minimind_ds.runtime.signals import STOP_SIGNALS, StopRequest
from minimind_ds.train import evaluator

ENDLESS = {"steps": 100_000, "schedule": "constant", "warmup_steps": 0, "tokens_per_step": 256, "micro_batch_size": 2}


def command(corpus, out, **changes):
    return [sys.executable, SCRIPT, *flags(corpus, out, **ENDLESS | changes)]


def assert_paused(out):
    assert status(out) == "paused"
    assert metrics(out, "step") == list(range(1, saved_steps(out)[-1] + 1))


@pytest.mark.parametrize("number", STOP_SIGNALS)
def test_each_signal_asks_for_a_stop(number):
    earlier = signal.signal(number, signal.SIG_DFL)
    with StopRequest() as stop:
        os.kill(os.getpid(), number)
        assert stop.reason == number.name
    signal.signal(number, earlier)


@pytest.mark.parametrize(("number", "file"), [(signal.SIGUSR1, "zero2.json"), (signal.SIGINT, "zero3.json")])
def test_a_signal_to_one_rank_pauses_all_and_loses_nothing(corpus, tmp_path, number, file):
    with started_ranks(2, command(corpus, tmp_path / "run", deepspeed_config=file)) as ranks:
        wait_for_step(tmp_path / "run", 3, ranks[0])
        ranks[1].send_signal(number)
        assert [rank.wait(25) for rank in ranks] == [75, 75]
    assert_paused(tmp_path / "run")
    last = saved_steps(tmp_path / "run")[-1] + 2
    for out in ("run", "whole"):
        train(corpus, tmp_path / out, **ENDLESS, stop_after=last)
    assert metrics(tmp_path / "run", "loss") == pytest.approx(metrics(tmp_path / "whole", "loss"), abs=1e-4)


def test_a_closed_terminal_saves(corpus, tmp_path):
    ours, theirs = pty.openpty()
    in_terminal = ["env", "--default-signal=HUP", "setsid", "--ctty", "--wait"]  # the tests may run under nohup
    with started([*in_terminal, *command(corpus, tmp_path)], stdin=theirs, stdout=theirs, stderr=theirs) as job:
        os.close(theirs)
        wait_for_step(tmp_path, 3, job)
        os.close(ours)
        assert job.wait(25) == 75
    assert_paused(tmp_path)


def test_under_nohup_sighup_stays_ignored_and_a_long_step_is_cut_short(corpus, tmp_path):
    with started(["nohup", *command(corpus, tmp_path, tokens_per_step=8192, micro_batch_size=1)]) as job:
        wait_for_step(tmp_path, 1, job)
        job.send_signal(signal.SIGHUP)
        wait_for_step(tmp_path, len(metrics(tmp_path)) + 2, job)
        job.terminate()
        assert job.wait(25) == 75
    assert_paused(tmp_path)


def test_the_time_limit_pauses(corpus, tmp_path):
    train(corpus, tmp_path, **ENDLESS, stop_after=1)
    assert train(corpus, tmp_path, **ENDLESS, time_limit=6).status == "paused"
    assert_paused(tmp_path)


def test_a_stop_during_the_final_evaluation_leaves_it_for_the_resume(corpus, tmp_path, monkeypatch):
    evaluate = evaluator.evaluate

    def interrupted(*arguments):
        os.kill(os.getpid(), signal.SIGUSR1)
        return evaluate(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(evaluator, "evaluate", interrupted)
        assert train(corpus, tmp_path, steps=2).status == "paused"
    assert train(corpus, tmp_path, steps=2).status == "finished"
    assert ["valid_loss" in record for record in metrics(tmp_path)] == [False, True]


def test_kill_9_during_a_save_costs_nothing(corpus, tmp_path):
    options = {**ENDLESS, "steps": 40, "save_every": 1}
    with started(command(corpus, tmp_path / "run", **options)) as job:
        wait_for_step(tmp_path / "run", 2, job)
        while not any(tmp_path.glob("run/checkpoints/.step-*.partial/model.safetensors")):
            assert job.poll() is None
        job.kill()
    train(corpus, tmp_path / "run", **options)
    train(corpus, tmp_path / "whole", **options | {"save_every": None})
    assert same_weights(tmp_path / "run", tmp_path / "whole")
    assert metrics(tmp_path / "run", "step") == list(range(1, 41))
    assert not list(tmp_path.glob("run/checkpoints/.*"))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_frozen_rank_ends_the_job(corpus, tmp_path, number):
    with started_ranks(2, command(corpus, tmp_path), **{PATIENCE_VARIABLE: 8}) as ranks:
        wait_for_step(tmp_path, 2, ranks[0])
        ranks[1].send_signal(number)
        assert ranks[0].wait(60) == 1
        assert "a rank died" in ranks[0].output()
        assert "Traceback" not in ranks[0].output()
    assert status(tmp_path) == "failed"


def test_ctrl_c_stops_a_hub_download(corpus, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        env = environment(HF_ENDPOINT=f"http://127.0.0.1:{silent_hub.getsockname()[1]}", HF_HUB_OFFLINE=0)
        with started(command(corpus, tmp_path / "run", init_from="some/model"), env, fresh=True) as job:
            silent_hub.settimeout(120)
            with silent_hub.accept()[0]:
                job.send_signal(signal.SIGINT)
                assert job.wait(10) == -signal.SIGINT
