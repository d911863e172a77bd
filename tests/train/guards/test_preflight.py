"""A fast path that is wrong, or that fails, gives way to a plainer one before step 1."""

import pytest
import torch
from helpers import metrics, train
from stages import stage_flags

from minimind_ds.errors import RunError
from minimind_ds.generation import cache
from minimind_ds.model import attention, head, transformer
from minimind_ds.model.attention import DocumentBounds
from minimind_ds.train.engine import muon
from minimind_ds.train.guards import preflight


def leaky(queries, keys, values, bounds):
    one_document = torch.arange(queries.shape[1]).expand_as(bounds.positions)
    return attention.plain(queries, keys, values, DocumentBounds(one_document))


def wrong_in_the_last_row(queries, keys, values, bounds):
    right = attention.plain(queries, keys, values, bounds)
    return torch.cat([right[:-1], right[:1]])


def wrong_weight_gradient(*arguments):
    losses, hidden_gradient, weight_gradient = head.chunk_losses_and_gradients(*arguments)
    return losses, hidden_gradient, weight_gradient / 2


def miscompile(function, **options):
    def with_positions_reversed(*arguments):
        hidden, routings = function(*arguments)
        return hidden.flip(1), routings

    return with_positions_reversed if function is transformer._run_blocks else function


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "warning"),
    [
        (attention, "fastest", lambda *how: leaky, "the leaky attention kernel failed the check"),
        (attention, "fastest", lambda *how: wrong_in_the_last_row, "last_row attention kernel failed the check"),
        (attention, "fastest", lambda *how: attention.varlen, "varlen attention kernel failed (NotImplementedError"),
        (transformer, "chunk_losses_and_gradients", wrong_weight_gradient, "the chunked loss failed the check"),
        (torch, "compile", miscompile, "torch.compile failed the check"),
    ],
)
def test_the_run_warns_and_has_the_right_losses(
    corpus, tmp_path, monkeypatch, capsys, owner, name, replacement, warning
):
    train(corpus, tmp_path / "sound", steps=2)
    monkeypatch.setattr(owner, name, replacement)
    train(corpus, tmp_path / "faulty", steps=2, compile=name == "compile")
    assert warning in capsys.readouterr().err
    for key in ("loss", "grad_norm"):
        assert metrics(tmp_path / "faulty", key) == pytest.approx(metrics(tmp_path / "sound", key), rel=1e-5)


def test_a_device_on_which_nothing_agrees_trains_nothing(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(preflight.PathCheck, "error", lambda *arguments: float("nan"))
    with pytest.raises(RunError, match="even the plain path"):
        train(corpus, tmp_path)


@pytest.mark.parametrize(("dtype", "bound"), [(torch.bfloat16, 0.03), (torch.float16, 0.005)])
def test_muon_in_16_bits_takes_a_gradient_too_small_for_fp16(dtype, bound):
    matrices = torch.randn(1, 48, 32, generator=torch.Generator().manual_seed(0)) * 1e-9
    wanted = muon.orthogonalise(matrices, torch.float32)
    assert (muon.orthogonalise(matrices, dtype) - wanted).norm() < bound * wanted.norm()


def test_muon_falls_back_to_fp32(corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(muon, "MAX_RELATIVE_ERROR", 1e-4)
    train(corpus, tmp_path, steps=1, precision="bf16")
    assert "Muon's update in bf16 failed its check" in capsys.readouterr().err


def test_a_device_that_decodes_wrongly_samples_nothing(stage_files, tmp_path, monkeypatch):
    attend = cache._attend_one
    monkeypatch.setattr(cache, "_attend_one", lambda *arguments: attend(*arguments).flip(2))
    with pytest.raises(RunError, match="log-probabilities of sampling and of training differ"):
        train(out=tmp_path, **stage_flags("grpo", stage_files))
