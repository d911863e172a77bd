"""Each later stage has the same update on any layout, and resumes on another after a kill."""

import signal
from pathlib import Path

import pytest
import torch
from helpers import CLI, built_once, flags, metrics, on_ranks, saved_steps, started, train, wait_for
from stages import STAGES, stage_flags

from minimind_ds import TrainSettings
from minimind_ds.checks.check_worker import first_step_errors
from minimind_ds.model import head
from minimind_ds.runs.checkpoint import read_checkpoint
from minimind_ds.runs.merge import Invocation
from minimind_ds.runtime.cluster import join
from minimind_ds.runtime.signals import StopRequest
from minimind_ds.train.run import Run

# ZeRO stage, batching and micro-batch, by the number of ranks. Beside `straight`, which is ZeRO-2 on one rank, every
# stage of training meets each ZeRO stage, each batching and each rank count.
LAYOUTS = {1: [(1, "bucketed", 1)], 2: [(3, "padded", 2)], 3: [(2, "packed", 1)]}
STEPS = 8


@pytest.fixture(scope="module")
def straight(stage_files, tmp_path_factory):
    """Each stage, without a stop and on one rank."""

    def build(folder):
        for stage in STAGES:
            options = {"steps": STEPS, "stop_after": 2, "save_every": 1}
            train(out=folder / stage, **stage_flags(stage, stage_files) | options)

    return built_once(tmp_path_factory, "straight", build)


def moments(run):
    tensors = read_checkpoint(run / "checkpoints/step-2").tensors()
    return torch.cat([tensors[name].flatten() for name in sorted(tensors) if name.endswith((".exp_avg", ".momentum"))])


def train_on_layouts(files, folder, ranks):
    with pytest.MonkeyPatch.context() as patch:  # the head's chunks are computed again, and ZeRO-3 must gather for that
        patch.setitem(head.CHUNK_LOGITS, "cpu", 1)
        patch.setattr(head, "MIN_CHUNK_TOKENS", 32)
        for stage in STAGES:
            for zero, batching, rows in LAYOUTS[ranks]:
                layout = {"deepspeed_config": f"zero{zero}.json", "batching": batching, "micro_batch_size": rows}
                layout |= {"gradient_checkpointing": batching == "bucketed", "steps": STEPS, "stop_after": 2}
                train(out=Path(folder) / stage / str(zero), **stage_flags(stage, files) | layout)


@pytest.mark.parametrize("ranks", LAYOUTS)
def test_the_gradient_is_the_same(stage_files, straight, tmp_path, ranks):
    if ranks == 1:
        train_on_layouts(stage_files, tmp_path, ranks)
    else:
        on_ranks(ranks, train_on_layouts, stage_files, tmp_path, ranks)
    for stage in STAGES:
        wanted = moments(straight / stage)
        for zero, _, _ in LAYOUTS[ranks]:
            run = tmp_path / stage / str(zero)
            assert (moments(run) - wanted).norm() < 1e-4 * wanted.norm(), run
            assert metrics(run, "loss") == pytest.approx(metrics(straight / stage, "loss"), rel=1e-4, abs=1e-6), run


@pytest.mark.parametrize("stage", STAGES)
def test_the_gradient_is_that_of_one_example_at_a_time(stage_files, straight, stage):
    errors = first_step_errors(straight / stage)
    assert max(errors.gradient, errors.norm, errors.loss) < 1e-5


def resume_all(folder):
    """As `train --out RUN` does, with nothing but the new layout."""
    for run in (Path(folder) / stage for stage in STAGES):
        layout = {"deepspeed_config": "zero3.json", "batching": "padded"}
        with StopRequest(None) as stop, join(stop) as cluster:
            Run(
                Invocation.of(TrainSettings(out=run, stop_after=saved_steps(run)[-1] + 2, **layout)), cluster, stop
            ).execute()


def test_a_killed_run_resumes_on_another_layout(stage_files, tmp_path):
    killed = tmp_path / "killed"
    for stage in STAGES:
        options = stage_flags(stage, stage_files) | {"steps": 1000, "lr": 1e-3, "save_every": 2}
        with started([*CLI, "train", *flags(out=killed / stage, **options)]) as process:
            wait_for(lambda: saved_steps(killed / stage) or process.poll() is not None)  # noqa: B023
            process.send_signal(signal.SIGKILL)
            assert process.wait() == -signal.SIGKILL, process.output()
        train(out=tmp_path / stage, **options, stop_after=saved_steps(killed / stage)[-1] + 2)
    on_ranks(2, resume_all, killed)
    for stage in STAGES:
        for key in ("loss", "grad_norm", "tokens"):
            assert metrics(killed / stage, key) == pytest.approx(metrics(tmp_path / stage, key), rel=1e-4, abs=1e-6), (
                stage
            )
