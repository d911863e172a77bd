"""What only a CUDA device can show. `make gpu-check` runs these."""

import json

import pytest
import torch
from helpers import metrics, settings, train

from minimind_ds.model import attention
from minimind_ds.model.presets import PRESETS
from minimind_ds.tools.check import TOLERANCE
from minimind_ds.tools.reference import first_step_errors

pytestmark = pytest.mark.gpu
REAL_SIZES = {"model": "demo", "max_seq_len": 512, "micro_batch_size": 2, "accumulation_steps": 3}


@pytest.mark.parametrize("name", ["26m", "64m"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_kernel_agrees_with_the_plain_one(name, dtype):
    shape, device = PRESETS[name], torch.device("cuda")
    kernel = attention.fastest(device, dtype, compiled=True)
    assert attention.checked(kernel, device, dtype, shape.heads, shape.kv_heads, shape.head_dim) == (kernel, None)


@pytest.mark.parametrize(("precision", "compiled"), [("fp32", False), ("bf16", True), ("fp16", False)])
def test_the_gradient_is_plain_pytorchs(corpus, tmp_path, precision, compiled):
    train(corpus, tmp_path, steps=1, precision=precision, compile=compiled, **REAL_SIZES)
    assert json.loads((tmp_path / "run.json").read_text())["settings"]["compile"] == compiled
    assert first_step_errors(settings(corpus, tmp_path, **REAL_SIZES)).gradient < TOLERANCE[precision]


def test_a_resume_follows_the_unbroken_run(corpus, tmp_path):
    for out, stop in (("whole", None), ("parts", 3), ("parts", None)):
        train(corpus, tmp_path / out, steps=6, stop_after=stop, **REAL_SIZES)
    assert metrics(tmp_path / "parts", "loss") == pytest.approx(metrics(tmp_path / "whole", "loss"), abs=1e-4)


def test_running_out_of_gpu_memory_shrinks_the_micro_batch(corpus, tmp_path, capsys):
    options = {"model": "26m", "max_seq_len": 512, "tokens_per_step": 32 * 512, "steps": 2}
    train(corpus, tmp_path / "roomy", micro_batch_size=4, **options)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(3e9 / torch.cuda.get_device_properties(0).total_memory)
    try:
        train(corpus, tmp_path / "tight", micro_batch_size=32, **options)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "out of memory: micro-batch" in capsys.readouterr().err
    assert metrics(tmp_path / "tight", "loss") == pytest.approx(metrics(tmp_path / "roomy", "loss"), abs=1e-4)
