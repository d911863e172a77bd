import math
import re
import signal
import subprocess
import sys
import time

import pytest
import torch
from helpers import ROOT

from minimind_ds.bench import scaling
from minimind_ds.bench.generation import ceiling
from minimind_ds.bench.runner import Trial, summarise
from minimind_ds.bench.scaling import HostsRun
from minimind_ds.bench.suites import compare_curves
from minimind_ds.bench.track import SLOPE, TRACKS, TrackRun, run_to
from minimind_ds.cli.main import dispatch
from minimind_ds.errors import RunError
from minimind_ds.model.presets import PRESETS

SIZES = ("--model", "tiny", "--max-seq-len", 32, "--tokens-per-step", 256, "--micro-batch-sizes", 8, "--repeats", 1)


def trial(*rates):
    return Trial([{"tokens": 100, "tokens_per_second": r, "memory_bytes": 1, "fill": 0.5} for r in rates], 3.0, 0.0)


def test_rates_count_real_tokens_after_the_warm_up():
    row = summarise([trial(10, 100, 100), trial(10, 50, 50), trial(10, 200, 200)], warm_up_steps=1)
    assert [row[key] for key in ("tokens_per_second", "slowest", "fastest", "compile_seconds")] == [100, 50, 200, 9]


def test_a_step_that_compiles_again_counts_as_compile_time():
    late = trial(100, 100, 10, 100)
    late.steps[2]["compiled"] = True
    row = summarise([late], warm_up_steps=1)
    assert (row["tokens_per_second"], row["compile_seconds"]) == (100, 9)


def test_time_to_loss_is_that_of_the_first_evaluation_at_or_under_it():
    ours = [{"seconds": 10, "valid_loss": 5.5}, {"seconds": 20, "valid_loss": 4.9}, {"seconds": 30, "valid_loss": 4}]
    compared = compare_curves({"base": [{"seconds": 90, "valid_loss": 5}], "minimind-ds, Muon": ours})
    assert list(compared["ratios"].values()) == [4.5]


def test_a_peer_gets_the_same_documents(cli, corpus, tmp_path):
    pytest.importorskip("transformers")
    chosen = ("--suites", "speed", "techniques", "--only", "recipe, eager", "padded, not", "--precision", "fp32")
    places = ("--data", corpus, "--peers", ROOT / "benchmarks", "--out", tmp_path)
    speed, techniques = cli("bench", *places, *SIZES, *chosen, "--json")["suites"].values()
    peer, ours = speed["table"]["MiniMind recipe, eager"], techniques["table"]["padded, not compiled"]
    assert peer["fill"] == pytest.approx(ours["fill"], rel=0.2)
    assert len(speed["matmul_flops_samples"]) == 2
    assert techniques["ratios"]["activations, bf16 over fp32"] < 0.7
    assert (tmp_path / "bench.png").read_bytes()[1:4] == b"PNG"


def test_all_generators_write_replies_of_about_the_same_length(corpus, tmp_path, capsys):
    pytest.importorskip("transformers")
    words = ["--suites", "generation", "--data", corpus, "--peers", ROOT / "benchmarks", "--out", tmp_path, *SIZES]
    assert dispatch(["bench", *map(str, words)]) == 0
    screen = capsys.readouterr()
    lengths = [int(length) for length in re.findall(r"(\d+) a reply", screen.err)]
    assert len(lengths) >= 4 and 35 < min(lengths) <= max(lengths) < 65
    assert "over transformers at its best" in screen.out


def test_the_trainer_gets_whole_micro_batches_of_like_lengths(monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from trainer import in_order

    documents = [torch.zeros(length) for length in (9, 2, 5, 8, 3, 6, 7)]
    lengths = [len(record["input_ids"]) for record in in_order(documents, 2, 4, grouped=True)]
    assert sorted(lengths[at : at + 2] for at in range(0, 8, 2)) == [[2, 3], [5, 6], [7, 8], [9, 9]]


def test_trials_past_the_time_limit_are_marked_and_the_results_written(cli, corpus, tmp_path):
    limited = ("--suites", "accumulation", "convergence", "--time-limit", "1s", "--steps", 100_000)
    printed = cli("bench", "--data", corpus, *SIZES, *limited, "--out", tmp_path)
    assert printed.count("out of time") == 4
    assert {path.name for path in tmp_path.iterdir()} >= {"bench.json", "bench.png"}


def test_sigterm_ends_a_child_jobs_processes_too():
    program = (
        "import os, sys; from minimind_ds.runtime.launch_env import run_job;"
        "run_job(['sh', '-c', 'sleep 60 & echo started; wait'], dict(os.environ), sys.stdout, None)"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, cwd=ROOT) as parent:
        parent.stdout.readline()
        time.sleep(0.5)
        parent.terminate()
        assert parent.wait(30) == 128 + signal.SIGTERM
        assert parent.communicate(timeout=30)[0] == b""  # the pipe closes only once `sleep` is gone


def test_the_track_corrects_a_length_until_the_run_ends_at_the_target():
    def train(tokens):
        return TrackRun(14 - 0.8 * math.log(tokens), tokens, tokens / 100, tokens, 5 + tokens / 100)

    result, needed = run_to(3.5, 1e5, train), math.exp(10.5 / 0.8)
    assert (result.loss, result.tokens) == (3.5, pytest.approx(needed, rel=0.03))
    assert result.wall_seconds == pytest.approx(5 + result.tokens / 100)
    with pytest.raises(RunError, match=r"no run of 4 ended near a loss of 0.100"):
        run_to(0.1, 1e5, train)


def test_the_track_reports_what_its_runs_took(cli, corpus, tmp_path, monkeypatch):
    monkeypatch.setitem(TRACKS, "short", TRACKS["short"]._replace(shape=PRESETS["tiny"], recipe_length=1))
    monkeypatch.setattr("minimind_ds.bench.track.NEAR", 9)  # the test above has the corrections
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    results = cli("bench", "track", "--data", corpus, "--tokens", "4k", "--seeds", 1, "--out", tmp_path, "--json")
    ours = results["contenders"]["minimind-ds"]
    assert 4000 <= ours["tokens"]["mean"] < 4600 and ours["seconds"]["mean"] < ours["wall_seconds"]["mean"]
    assert ours["flops"]["mean"] > 6 * 30_000 * 4000
    assert list(results["ratios"]) == ["sooner than MiniMind's recipe"]


def test_the_ceiling_of_generation_is_set_by_matmuls_or_by_memory():
    shape, lengths = PRESETS["26m"], [(0, 1)] * 4
    assert ceiling(shape, lengths, 1e18, 2 * shape.parameters, 2) == pytest.approx(4)
    assert ceiling(shape, lengths, shape.flops_per_token(0) / 3, 1e18, 2) == pytest.approx(1)


def test_runs_that_scatter_around_the_target_are_averaged():
    losses = iter([3.5, 3.6, 3.5])
    result = run_to(3.55, 1000, lambda tokens: TrackRun(next(losses), 1000, 10.0, 1.0, 12.0))
    assert result.loss == pytest.approx(3.55) and result.seconds == pytest.approx(9.58, abs=0.01)


def test_two_hosts_are_charged_for_the_tokens_that_a_higher_loss_would_take():
    alone, two = HostsRun(3.5, 100.0, 50, 0), HostsRun(3.5 + SLOPE * math.log(1.25), 50.0, 50, 1000, "int4")
    row = scaling._summary([(two, alone)])
    assert (row["step_seconds"], row["over_one_host"]) == pytest.approx((1.0, 1.6))
