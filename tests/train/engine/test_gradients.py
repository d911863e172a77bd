"""The one idea: however a step is divided, its gradient is plain PyTorch's on the undivided batch."""

import itertools
import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from helpers import ds_json, metrics, on_ranks, train
from reference import ERRORS, follows_plain_pytorch, orthogonalised
from stages import stage_flags

from minimind_ds.checks.check_worker import first_step_errors
from minimind_ds.model import attention
from minimind_ds.runs.checkpoint import read_checkpoint
from minimind_ds.runtime.device import EMULATE_PRECISION
from minimind_ds.train.engine.muon import orthogonalise

BATCHINGS = ("packed", "bucketed", "padded")
EIGHT_ROWS = 8 * 32


def errors(data, out, **changes):
    train(data, out, **{"steps": 1, "skip_bad": True} | changes)  # short rows cut some conversations
    return first_step_errors(out)


def assert_exact(found, case=None):
    assert max(found.gradient, found.norm, found.loss) < 1e-5, (found, case)


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("batching", BATCHINGS)
@pytest.mark.parametrize(("micro", "accumulation"), [(8, 1), (2, 4)])
def test_one_rank(corpus, tmp_path, stage, batching, micro, accumulation):
    file = ds_json(
        tmp_path / "ds.json", stage, train_micro_batch_size_per_gpu=micro, gradient_accumulation_steps=accumulation
    )
    assert_exact(errors(corpus, tmp_path / "run", deepspeed_config=file, batching=batching))
    resolved = json.loads((tmp_path / "run/run.json").read_text())["deepspeed_config"]
    assert (resolved["train_micro_batch_size_per_gpu"], resolved["gradient_accumulation_steps"]) == (
        micro,
        accumulation,
    )


def every_layout(corpus, chats, folder):
    folder = Path(folder)
    cases = [{"deepspeed_config": f"zero{s}.json", "batching": b} for s, b in itertools.product((1, 2, 3), BATCHINGS)]
    cases += [{"deepspeed_config": f"zero{stage}.json", "gradient_checkpointing": True} for stage in (2, 3)]
    cases += [{"deepspeed_config": "zero2_offload.json"}, {"tokens_per_step": 32}, {"data": chats}]
    for number, case in enumerate(cases):
        options = {"data": corpus, "micro_batch_size": 2, "tokens_per_step": EIGHT_ROWS, **case}
        assert_exact(errors(out=folder / str(number), **options), case)
    for optimizer, stage in itertools.product(("adamw", "muon"), ("2", "3", "2_offload")):
        out = folder / f"{optimizer}{stage}"
        file = ds_json(folder / f"clip{dist.get_rank()}.json", **CLIPPED[stage], gradient_clipping=0.1)
        follows_plain_pytorch(corpus, out, optimizer, deepspeed_config=file)


CLIPPED = {
    "2": {"zero": {"round_robin_gradients": True}},
    "3": {"stage": 3},
    "2_offload": {"zero": {"offload_optimizer": {"device": "cpu"}}},
}


@pytest.mark.parametrize("ranks", [2, 3])
def test_several_ranks(corpus, chats, tmp_path, ranks):
    on_ranks(ranks, every_layout, corpus, chats, tmp_path)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_the_update_is_plain_pytorchs(corpus, tmp_path, optimizer):
    file = ds_json(tmp_path / "ds.json", gradient_clipping=0.1)
    follows_plain_pytorch(corpus, tmp_path / "run", optimizer, steps=5, deepspeed_config=file)


@pytest.mark.parametrize("shape", [(300, 260), (260, 700)])
def test_muons_strips_give_the_textbooks_update(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    wanted = orthogonalised(matrix)
    assert (orthogonalise(matrix[None], torch.float32)[0] - wanted).norm() < 1e-4 * wanted.norm()


@pytest.mark.parametrize(
    ("stage", "kernel"),
    [("lora", "matmul"), ("dpo", "by-document"), ("distillation", "by-document"), ("grpo", "matmul")],
)
def test_compiled_later_stages(stage_files, tmp_path, capsys, monkeypatch, stage, kernel):
    """In step 2, when the adapters are no longer zero and the model has left its reference."""
    if kernel == "by-document":
        monkeypatch.setattr(attention, "LONGEST_MASKED_ROW_COMPILED", 0)
    for name in ("compiled", "plain"):
        train(out=tmp_path / name, **stage_flags(stage, stage_files), compile=name == "compiled")
    assert f"{kernel} attention, compiled" in capsys.readouterr().out
    compiled, plain = (
        read_checkpoint(tmp_path / name / "checkpoints/step-2").tensors() for name in ("compiled", "plain")
    )
    got, wanted = (
        torch.cat([one[key].flatten() for key in plain if key.endswith(("exp_avg", "momentum"))])
        for one in (compiled, plain)
    )
    assert (got - wanted).norm() < 1e-4 * wanted.norm()
    assert metrics(tmp_path / "compiled", "loss") == pytest.approx(metrics(tmp_path / "plain", "loss"), 1e-4, 1e-6)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bit_updates_keep_to_the_bounds_of_the_gpu_test(corpus, tmp_path, optimizer, precision):
    file = ds_json(tmp_path / "ds.json", gradient_clipping=0.1)
    options = {"deepspeed_config": file, "precision": precision, "steps": 5}
    follows_plain_pytorch(corpus, tmp_path / "run", optimizer, *ERRORS[precision], **options)


@pytest.mark.parametrize("batching", ["packed", "bucketed"])
def test_compiled_blocks(corpus, tmp_path, capsys, batching):
    assert_exact(errors(corpus, tmp_path, compile=True, batching=batching))
    assert "matmul attention, compiled" in capsys.readouterr().out


def test_stage_3_leaves_torch_as_it_found_it(corpus, tmp_path):
    train(corpus, tmp_path, steps=1, deepspeed_config="zero3.json")
    assert torch.nn.functional.linear is torch._C._nn.linear


def test_compiled_blocks_with_checkpointing(corpus, tmp_path):
    assert_exact(errors(corpus, tmp_path, compile=True, gradient_checkpointing=True))
    assert "matmul attention, compiled" in (tmp_path / "run.json").read_text()


@pytest.mark.parametrize(
    "section", [{"torch_autocast": {"enabled": True, "dtype": "bf16"}}, {"bf16": {"enabled": True}}]
)
def test_bf16_with_64_accumulation_steps_is_as_near_to_fp32_as_with_one(corpus, tmp_path, monkeypatch, section):
    monkeypatch.setenv(EMULATE_PRECISION, "1")
    options = {
        "deepspeed_config": ds_json(tmp_path / "ds.json", **section),
        "precision": None,
        "tokens_per_step": 64 * 32,
        "optimizer": "adamw",  # its small first embedding keeps the error of bf16 itself well below that of a bad sum
    }
    one, many = (errors(corpus, tmp_path / str(rows), micro_batch_size=rows, **options).gradient for rows in (64, 1))
    assert 1e-4 < one < 2e-2
    assert many < 1.1 * one


def test_fp16_gradient_is_unscaled(corpus, tmp_path):
    found = errors(corpus, tmp_path, precision="fp16")
    assert 1e-5 < found.gradient < 5e-3
    assert metrics(tmp_path, "loss_scale") == [65536]


def test_the_short_last_step_of_an_epoch_is_a_mean_over_its_own_tokens(corpus, tmp_path):
    assert_exact(errors(corpus, tmp_path, tokens_per_step=100_000, micro_batch_size=64))
    assert metrics(tmp_path, "tokens")[0] < 20_000
