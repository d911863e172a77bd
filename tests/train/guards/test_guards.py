import contextlib
import json
import os
import resource
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from helpers import ds_json, metrics, on_ranks, saved_steps, train

from minimind_ds.errors import RankError, RunError
from minimind_ds.runs.checkpoint import read_checkpoint
from minimind_ds.runtime import device
from minimind_ds.train.step import Stepper

SMALL = {"tokens_per_step": 128, "micro_batch_size": 2}


def state_at(out, step):
    return read_checkpoint(Path(out) / f"checkpoints/step-{step}")


def poison(is_bad):
    """Make the loss of the steps that start at some positions NaN, as bad data would. Replaces Stepper.run."""
    original = Stepper.run

    def run(self, state, *arguments):
        def spoil(module, inputs, loss):
            return loss * float("nan") if is_bad(state.position) else None

        with self._engine._model.lm_head.register_forward_hook(spoil):
            return original(self, state, *arguments)

    return run


def nan_on_the_last_rank(corpus, folder):
    if os.environ["RANK"] == "1":
        Stepper.run = poison(lambda start: start.row == 4)
    os.environ[device.EMULATE_PRECISION] = "1"
    sections = ({}, {"bf16": {"enabled": True}})
    cases = [(stage, section) for stage in (0, 2, 3) for section in sections]
    cases += [(2, {"zero": {"offload_optimizer": {"device": "cpu"}}})]
    for number, (stage, section) in enumerate(cases):
        out, file = Path(folder) / str(number), Path(folder) / f"{os.environ['RANK']}.json"
        options = {"deepspeed_config": ds_json(file, stage, **section), "precision": None if section else "fp32"}
        train(corpus, out, steps=3, save_every=1, **options, **SMALL)
        before, after = state_at(out, 1).tensors(), state_at(out, 2).tensors()
        assert all(torch.equal(before[name], after[name]) for name in before)
        assert [record.get("skipped") for record in metrics(out)] == [None, "non_finite", None]
        assert state_at(out, 3).state.updates == 2


def test_a_non_finite_step_on_one_rank_changes_nothing_on_any(corpus, tmp_path):
    assert "step 2 is not finite and changes no weight (1 so far). Its documents" in on_ranks(
        2, nan_on_the_last_rank, corpus, tmp_path
    )


def test_a_step_that_overflows_is_taken_again_at_a_lower_scale(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv(device.EMULATE_PRECISION, "1")
    for power in (12, 32):
        file = ds_json(tmp_path / "ds.json", fp16={"enabled": True, "initial_scale_power": power})
        train(corpus, tmp_path / str(power), steps=4, deepspeed_config=file, precision=None, **SMALL)
    state = state_at(tmp_path / "32", 4).state
    assert (state.updates, state.guard.non_finite_steps) == (4, 0)
    assert metrics(tmp_path / "32", "loss") == pytest.approx(metrics(tmp_path / "12", "loss"), abs=0.01)


def test_a_run_in_which_no_weight_changed_fails(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv(device.EMULATE_PRECISION, "1")
    file = ds_json(tmp_path / "ds.json", fp16={"enabled": True, "loss_scale": 2**32})
    with pytest.raises(RunError, match="no step changed a weight"):
        train(corpus, tmp_path / "run", steps=2, deepspeed_config=file, precision=None, **SMALL)
    assert not (tmp_path / "run/model").exists()


def test_many_16_bit_additions_get_a_warning(corpus, tmp_path, capsys):
    file = ds_json(tmp_path / "ds.json", fp16={"enabled": True}, data_types={"grad_accum_dtype": "fp16"})
    train(
        corpus,
        tmp_path / "run",
        steps=1,
        deepspeed_config=file,
        precision="fp16",
        micro_batch_size=1,
        accumulation_steps=65,
    )
    assert "65 micro-batches are summed in 16 bits" in capsys.readouterr().err


def test_a_low_limit_halves_the_micro_batch_then_checkpoints_and_keeps_the_update(corpus, tmp_path, capsys):
    train(corpus, tmp_path / "roomy", steps=3)
    train(corpus, tmp_path / "tight", steps=3, memory_limit="1MB", micro_batch_size=8)
    warnings = capsys.readouterr().err
    assert all(text in warnings for text in ("micro-batch 8 -> 4, accumulation 4", "2 -> 1", "checkpointing is on"))
    assert metrics(tmp_path / "tight", "loss") == pytest.approx(metrics(tmp_path / "roomy", "loss"), abs=1e-5)


def test_memory_is_watched_during_the_run(corpus, tmp_path, monkeypatch, capsys):
    original, limit = Stepper.run, psutil.Process().memory_info().rss + 300_000_000

    def run(self, state, schedule, wants_save):
        if state.updates == 1:
            torch.ones(100_000_000, device=self._cluster.device)
        return original(self, state, schedule, wants_save)

    monkeypatch.setattr(Stepper, "run", run)
    train(corpus, tmp_path, steps=4, memory_limit=limit)
    assert capsys.readouterr().err.count("is over the limit") == 1


WIDE = {
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 4096,
    "vocab_size": 512,
}
HUNGRY = {"steps": 2, "tokens_per_step": 8192, "micro_batch_size": 64, "max_seq_len": 64, "save_every": 1}
BALLAST = []


def leave_little_memory():
    """The feed-forward activations of 64 rows take 134 MB, several times over."""
    device.release_memory(torch.device("cpu"))
    in_use = psutil.Process().memory_info().vms
    # Holes in the heap would take the activations and never meet the limit, so they are filled first.
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 20_000_000, resource.RLIM_INFINITY))
    with contextlib.suppress(MemoryError):
        while True:
            BALLAST.append(np.empty(30_000_000, np.uint8))
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 225_000_000, resource.RLIM_INFINITY))


def run_out_of_memory(corpus, folder):
    folder, original, unlimited = Path(folder), Stepper.run, (resource.RLIM_INFINITY,) * 2
    options = {"model": folder / "config.json", **HUNGRY}

    def run(self, state, schedule, wants_save):
        if state.updates == 1 and self._cluster.rank == self._cluster.size - 1:
            leave_little_memory()
        return original(self, state, schedule, wants_save)

    Stepper.run = run
    if os.environ["WORLD_SIZE"] == "2":
        train(corpus, folder / "mid-run", **options)
        return
    Stepper.run = original
    train(corpus, folder / "roomy", **options | {"micro_batch_size": 2})
    leave_little_memory()
    train(corpus, folder / "at-start", **options)
    resource.setrlimit(resource.RLIMIT_AS, unlimited)
    Stepper.run = run
    with pytest.raises(RankError, match="--micro-batch-size 32"):
        train(corpus, folder / "stage-3", deepspeed_config="zero3.json", **options)


def test_real_allocation_failures(corpus, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(WIDE))
    assert "out of memory: micro-batch 64 -> 32" in on_ranks(1, run_out_of_memory, corpus, tmp_path)
    assert "another rank ran out of memory" in on_ranks(2, run_out_of_memory, corpus, tmp_path)
    assert saved_steps(tmp_path / "stage-3") == [1]
    for out in ("at-start", "mid-run"):
        assert metrics(tmp_path / out, "grad_norm") == pytest.approx(metrics(tmp_path / "roomy", "grad_norm"), rel=1e-4)
