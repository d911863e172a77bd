"""Matmuls in 8 bits, and when a run takes them."""

import json

import pytest
import torch
import torch.nn.functional as F
from helpers import metrics, resolved, train

from minimind_ds.errors import InputError
from minimind_ds.model import int8
from minimind_ds.train import assembly
from minimind_ds.train.guards.preflight import PathCheck


def test_all_three_products_are_within_rounding_for_rows_of_any_scale():
    generator = torch.Generator().manual_seed(0)
    x, weight, upstream = (torch.randn(size, generator=generator) for size in ((2, 40, 64), (48, 64), (2, 40, 48)))
    upstream[..., :16] *= 1e-4  # as the queries' gradient beside the values'
    x[0, 0] = 0
    results = []
    for linear in (F.linear, int8.int8_linear):
        inputs = x.clone().requires_grad_(), weight.clone().requires_grad_()
        output = linear(*inputs)
        results.append([output.detach(), *torch.autograd.grad(output, inputs, upstream)])
    for wanted, got in zip(*results, strict=True):
        assert ((got - wanted).norm(dim=-1) <= 0.03 * wanted.norm(dim=-1)).all()


@pytest.fixture
def uncompiled(monkeypatch):
    """The choice does not depend on the compiler, which is slow. The rehearsal compiles these matmuls."""
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr(int8, "is_faster_than", lambda dtype, device: True)
    monkeypatch.setattr(assembly, "MIN_WIDTH_TO_TRY_INT8", 0)
    return {"compile": True, "precision": "bf16", "matmul": "auto", "steps": 4}


def int8_takes(seconds, monkeypatch):
    monkeypatch.setattr(PathCheck, "seconds", lambda check, model, rows: seconds if model.path.int8 else 1.0)


def matmul_of(out):
    return json.loads((out / "run.json").read_text())["settings"]["matmul"]


@pytest.mark.parametrize(("seconds", "chosen"), [(0.8, "int8"), (0.99, "plain")])
def test_auto_goes_by_the_timing_and_a_resume_keeps_it(corpus, tmp_path, uncompiled, monkeypatch, seconds, chosen):
    int8_takes(seconds, monkeypatch)
    train(corpus, tmp_path / "parts", stop_after=2, **uncompiled)
    int8_takes(1.8 - seconds, monkeypatch)
    train(corpus, tmp_path / "parts", **uncompiled)
    train(corpus, tmp_path / "stated", **uncompiled | {"matmul": chosen})
    assert matmul_of(tmp_path / "parts") == chosen
    assert metrics(tmp_path / "parts", "loss") == metrics(tmp_path / "stated", "loss")


def test_a_wrong_product_is_not_trained_with(corpus, tmp_path, uncompiled, monkeypatch, capsys):
    int8_takes(0.5, monkeypatch)
    monkeypatch.setattr(int8, "_product", lambda left, right: 2 * torch._int_mm(left, right))
    for matmul in ("auto", "int8"):
        train(corpus, tmp_path / matmul, stop_after=1, **uncompiled | {"matmul": matmul})
        assert matmul_of(tmp_path / matmul) == "plain"
    assert capsys.readouterr().err.count("the int8 matmuls failed the check") == 1


def test_auto_leaves_a_trained_model_and_a_run_that_began_plain_as_they_are(
    corpus, trained_run, tmp_path, uncompiled, monkeypatch
):
    int8_takes(0.5, monkeypatch)
    train(corpus, tmp_path / "tuned", init_from=trained_run, stop_after=1, **uncompiled)
    del uncompiled["matmul"]
    train(corpus, tmp_path / "begun", stop_after=1, **uncompiled | {"precision": "fp32"})
    train(corpus, tmp_path / "begun", stop_after=2, **uncompiled)
    assert matmul_of(tmp_path / "tuned") == matmul_of(tmp_path / "begun") == "plain"


def test_fp32_is_never_rounded(corpus, tmp_path, uncompiled, monkeypatch):
    int8_takes(0.5, monkeypatch)
    train(corpus, tmp_path / "auto", stop_after=1, **uncompiled | {"precision": "fp32"})
    assert matmul_of(tmp_path / "auto") == "plain"
    with pytest.raises(InputError, match="computes in fp32"):
        resolved(corpus, tmp_path / "int8", compile=True, matmul="int8")
