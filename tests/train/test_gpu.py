"""What only a CUDA device can show. `make gpu-check` runs these."""

import json
from dataclasses import replace

import pytest
import torch
from helpers import ds_json, metrics, train
from reference import CLIPPING, ERRORS, follows_plain_pytorch
from stages import STAGES, stage_flags

from minimind_ds.checks.check import TOLERANCE
from minimind_ds.checks.check_worker import first_step_errors
from minimind_ds.cli.main import dispatch
from minimind_ds.data.sample.examples import Style
from minimind_ds.model import attention
from minimind_ds.model.presets import PRESETS
from minimind_ds.model.transformer import ComputePath, Transformer, initial_weights
from minimind_ds.objectives.next_token import NextToken
from minimind_ds.runtime.device import DTYPES
from minimind_ds.train.guards.preflight import PathCheck

pytestmark = pytest.mark.gpu
REAL_SIZES = {"model": "demo", "max_seq_len": 512, "micro_batch_size": 2, "accumulation_steps": 3}


@pytest.mark.parametrize("name", ["26m", "64m"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("style", [Style(), Style(span=128, dropout=0.1), Style(shares_prompts=True)])
def test_the_kernel_agrees_with_the_plain_one(tokenizer, name, precision, style):
    shape, device = replace(PRESETS[name], layers=2), torch.device("cuda")
    weights = initial_weights(shape, 0)
    model = Transformer(shape, weights)
    check = PathCheck(model, NextToken(), 512, precision, style)
    model.to(device, torch.float16 if precision == "fp16" else torch.float32)
    model.use(ComputePath(attention.fastest(device, DTYPES[precision], False, shape.head_dim, 512), chunked_head=True))
    assert check.error(model, rows=2) < 0.04


def test_the_compiled_26m_model_agrees_at_a_real_micro_batch(tokenizer):
    """The compiler chooses other kernels for many rows than for two."""
    shape, device = replace(PRESETS["26m"], layers=2), torch.device("cuda")
    model = Transformer(shape, initial_weights(shape, 0))
    check = PathCheck(model, NextToken(), 512, "bf16")
    model.to(device).use(ComputePath(attention.fastest(device, torch.bfloat16, True, 64, 512), True, chunked_head=True))
    assert check.error(model, rows=64) < 0.04


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("precision", ERRORS)
def test_several_steps_follow_plain_pytorch(corpus, tmp_path, capsys, optimizer, precision):
    file = ds_json(tmp_path / "ds.json", gradient_clipping=CLIPPING)
    options = {"deepspeed_config": file, "precision": precision, "compile": precision == "bf16", "steps": 5}
    follows_plain_pytorch(corpus, tmp_path / "run", optimizer, *ERRORS[precision], **options)
    assert "failed" not in capsys.readouterr().err


@pytest.mark.parametrize(("precision", "compiled"), [("fp32", False), ("bf16", True), ("fp16", False)])
def test_the_gradient_is_plain_pytorchs(corpus, tmp_path, precision, compiled):
    train(corpus, tmp_path, steps=1, precision=precision, compile=compiled, **REAL_SIZES)
    assert json.loads((tmp_path / "run.json").read_text())["settings"]["compile"] == compiled
    assert first_step_errors(tmp_path).gradient < TOLERANCE[precision]


def test_a_resume_follows_the_unbroken_run(corpus, tmp_path):
    for out, stop in (("whole", None), ("parts", 3), ("parts", None)):
        train(corpus, tmp_path / out, steps=6, stop_after=stop, **REAL_SIZES)
    assert metrics(tmp_path / "parts", "loss") == pytest.approx(metrics(tmp_path / "whole", "loss"), abs=1e-4)


@pytest.mark.parametrize("case", ["text", "dropout", "experts", "lora"])
def test_cuda_graphs_change_no_loss(corpus, stage_files, tmp_path, capsys, case):
    """Each batch has other numbers of documents and targets, and a step has several."""
    text = {"data": corpus, "steps": 12, "precision": "bf16", "micro_batch_size": 2, "accumulation_steps": 3}
    flags = {
        "text": text | {"model": "demo", "max_seq_len": 512},
        "dropout": text | {"dropout": 0.1, "fragment_length": 16, "max_seq_len": 64},
        "experts": text | {"model": "tiny-moe", "precision": "fp32"},
        "lora": stage_flags("lora", stage_files) | {"steps": 12, "replay_weight": 0},
    }[case]
    train(out=tmp_path / "plain", cuda_graphs=False, **flags)
    train(out=tmp_path / "graphs", **flags)
    screen = capsys.readouterr()
    assert (screen.out.count("CUDA graphs"), "CUDA graph" in screen.err) == (1, False)
    assert metrics(tmp_path / "graphs", "loss") == pytest.approx(metrics(tmp_path / "plain", "loss"), abs=5e-3)


def test_running_out_of_gpu_memory_shrinks_the_micro_batch(corpus, tmp_path, capsys):
    options = {"model": "26m", "max_seq_len": 512, "tokens_per_step": 32 * 512, "steps": 2}
    train(corpus, tmp_path / "roomy", micro_batch_size=4, **options)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1.5e9 / torch.cuda.get_device_properties(0).total_memory)
    try:
        train(corpus, tmp_path / "tight", micro_batch_size=32, **options)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "out of memory: micro-batch" in capsys.readouterr().err
    assert metrics(tmp_path / "tight", "loss") == pytest.approx(metrics(tmp_path / "roomy", "loss"), abs=1e-4)


@pytest.mark.parametrize("stage", STAGES)
def test_each_stages_gradient_is_plain_pytorchs(stage_files, tmp_path, stage):
    train(out=tmp_path, **stage_flags(stage, stage_files), stop_after=1)
    assert first_step_errors(tmp_path).gradient < 1e-4


def test_the_experts_blocks_give_the_cpus_gradient(corpus, tmp_path):
    train(corpus, tmp_path, model="tiny-moe", steps=1)
    assert first_step_errors(tmp_path).gradient < 1e-4


def test_decoding_with_a_graph_gives_the_cpus_replies(stage_files, tmp_path, cli, monkeypatch, capsys):
    words = ["generate", stage_files / "chat", "--data", stage_files / "prompts.jsonl", "--repetition-penalty", 1.3]
    dispatch(list(map(str, [*words, "--out", tmp_path / "gpu.jsonl"])))
    assert "CUDA graph" not in capsys.readouterr().err
    monkeypatch.setattr("minimind_ds.runtime.device.pick", lambda: torch.device("cpu"))
    cli(*words, "--out", tmp_path / "cpu.jsonl")
    assert (tmp_path / "gpu.jsonl").read_text() == (tmp_path / "cpu.jsonl").read_text()
