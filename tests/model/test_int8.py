"""Matmuls in 8 bits, and when a run takes them."""

import itertools
import json

import pytest
import torch
import torch.nn.functional as F
from helpers import metrics, resolved, train
from torch._inductor.utils import run_and_get_code

from minimind_ds.errors import InputError
from minimind_ds.model import int8
from minimind_ds.runtime import device as devices
from minimind_ds.train import assembly
from minimind_ds.train.guards.preflight import PathCheck


@pytest.mark.parametrize("compiled", [False, True])
def test_all_three_products_are_within_rounding_for_rows_of_any_scale(compiled):
    generator = torch.Generator().manual_seed(0)
    x, weight, upstream = (torch.randn(size, generator=generator) for size in ((2, 40, 64), (48, 64), (2, 40, 48)))
    upstream[..., :16] *= 1e-4  # as the queries' gradient beside the values'
    x[0, 0] = 0
    results = []
    for linear in (F.linear, torch.compile(int8.int8_linear, disable=not compiled)):
        inputs = x.clone().requires_grad_(), weight.clone().requires_grad_()
        output = linear(*inputs)
        results.append([output.detach(), *torch.autograd.grad(output, inputs, upstream)])
    for wanted, got in zip(*results, strict=True):
        assert ((got - wanted).norm(dim=-1) <= 0.03 * wanted.norm(dim=-1)).all()


@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize("sign", [1, -1])
def test_no_sum_overflows_when_every_integer_is_the_largest(tokens, sign):
    x, weight = torch.ones(tokens, 512, requires_grad=True), torch.full((768, 512), float(sign))
    output = int8.int8_linear(x, weight)
    output.sum().backward()
    torch.testing.assert_close(output, torch.full_like(output, 512 * sign))
    torch.testing.assert_close(x.grad, torch.full_like(x, 768 * sign))


def test_compiled_code_converts_whole_vectors_of_sums():
    """torch has no vector code for converting two registers of integers at once, which a loop in bf16 would ask for."""
    x, weight = torch.randn(64, 128, dtype=torch.bfloat16, requires_grad=True), torch.randn(96, 128, requires_grad=True)
    _, sources = run_and_get_code(lambda: torch.compile(int8.int8_linear)(x, weight).sum().backward())
    assert len(sources) == 2
    assert not any("convert<float,2,int32_t,2>" in source for source in sources)


@pytest.mark.parametrize("has_vnni", [True, False])
def test_a_cpu_gets_a_trial_by_its_units_alone(monkeypatch, has_vnni):
    monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: has_vnni)
    assert int8.is_faster_than(torch.bfloat16, torch.device("cpu")) == has_vnni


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


def test_a_busy_moment_does_not_decide(corpus, tmp_path, uncompiled, monkeypatch):
    for first in range(0, 8, 2):
        passes = itertools.count()

        def seconds(check, model, rows, passes=passes, busy=range(first, first + 4)):
            return (0.8 if model.path.int8 else 1.0) * (2 if next(passes) in busy else 1)

        monkeypatch.setattr(PathCheck, "seconds", seconds)
        train(corpus, tmp_path / str(first), stop_after=1, **uncompiled)
        assert matmul_of(tmp_path / str(first)) == "int8"


def test_a_wrong_product_is_not_trained_with(corpus, tmp_path, uncompiled, monkeypatch, capsys):
    int8_takes(0.5, monkeypatch)
    right_product = int8._product
    monkeypatch.setattr(int8, "_product", lambda *operands: 2 * right_product(*operands))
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


def test_fp32_is_rounded_only_in_a_run_that_did_not_ask_for_it(corpus, tmp_path, uncompiled, monkeypatch):
    int8_takes(0.5, monkeypatch)
    train(corpus, tmp_path / "auto", stop_after=1, **uncompiled | {"precision": "fp32"})
    assert matmul_of(tmp_path / "auto") == "plain"
    with pytest.raises(InputError, match="asks for fp32"):
        resolved(corpus, tmp_path / "int8", compile=True, matmul="int8")

    monkeypatch.setattr(devices, "native_formats", lambda device: [])
    train(corpus, tmp_path / "no bf16", stop_after=1, **uncompiled | {"precision": "auto"})
    settings = json.loads((tmp_path / "no bf16" / "run.json").read_text())["settings"]
    assert (settings["precision"], settings["matmul"]) == ("fp32", "int8")


def test_a_resume_on_a_cpu_of_the_same_name_without_vnni_times_int8_again(corpus, tmp_path, uncompiled, monkeypatch):
    int8_takes(0.5, monkeypatch)
    monkeypatch.setattr(int8, "lacks_vnni", lambda device: False)
    train(corpus, tmp_path, stop_after=1, **uncompiled)
    assert matmul_of(tmp_path) == "int8"
    monkeypatch.setattr(int8, "lacks_vnni", lambda device: True)
    monkeypatch.setattr(int8, "is_faster_than", lambda dtype, device: False)
    train(corpus, tmp_path, **uncompiled)
    assert matmul_of(tmp_path) == "plain"
