"""Each use of DeepSpeed's internals, held against its public getters."""

import os
from types import SimpleNamespace

import pytest
import torch
from helpers import ds_json, metrics, on_ranks, train

from minimind_ds.model.layers import saved_tensors
from minimind_ds.model.presets import PRESETS
from minimind_ds.model.transformer import Transformer, initial_weights
from minimind_ds.objectives.next_token import NextToken
from minimind_ds.recipe.recipe import Recipe
from minimind_ds.runtime.cluster import join
from minimind_ds.runtime.signals import StopRequest
from minimind_ds.train.engine import zero_internals
from minimind_ds.train.engine.engine import Engine

SHAPE = PRESETS["tiny"]


def internals_match_the_public_api():
    with join(StopRequest()) as cluster:
        import deepspeed

        for stage, round_robin in ((1, False), (2, True), (3, False)):
            zero = {"stage": stage, "round_robin_gradients": round_robin, "reduce_bucket_size": 10_000}
            config = {"train_micro_batch_size_per_gpu": 1, "zero_allow_untested_optimizer": True}
            config |= {"zero_optimization": zero, "fp16": {"enabled": True}}
            model = Transformer(SHAPE, initial_weights(SHAPE, 0))
            engine = Engine(model, NextToken(), config, Recipe("muon", 1e-3), "fp16", cluster)
            wanted = initial_weights(SHAPE, 1)
            engine.load(wanted if cluster.is_leader else {}, {"cur_scale": 1.0})
            for saved in saved_tensors(model):
                parameter = saved.parameter
                master = deepspeed.utils.safe_get_full_fp32_param(parameter)
                assert round_robin or torch.equal(saved.view(master), wanted[saved.name])
                with deepspeed.zero.GatheredParameters(parameter):
                    assert torch.equal(saved.view(parameter), wanted[saved.name].half())
            assert all(torch.equal(tensor, wanted[name]) for name, tensor in engine.weights().items())
            assert engine.loss_scaler()["cur_scale"] == engine._deepspeed.optimizer.loss_scale == 1
            assert not engine.loss_scale_can_fall()
            engine.close()
    assert not os.listdir(os.environ["TORCH_EXTENSIONS_DIR"])  # noqa: PTH208


def test_on_three_ranks_and_with_no_op_compiled(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    on_ranks(3, internals_match_the_public_api)


@pytest.mark.parametrize(
    ("precision", "zero"), [("fp32", {}), ("fp32", {"offload_optimizer": {"device": "cpu"}}), ("fp16", {})]
)
def test_our_norm_and_shortcuts_give_the_run_that_deepspeed_gives(corpus, tmp_path, monkeypatch, precision, zero):
    options = {"deepspeed_config": ds_json(tmp_path / "ds.json", zero=zero), "precision": precision, "steps": 3}
    train(corpus, tmp_path / "ours", **options)
    untouched = SimpleNamespace(local_square=lambda: torch.zeros(()), provide=lambda summed_squares: None)
    monkeypatch.setattr(zero_internals, "GradientNorm", lambda engine: untouched)
    monkeypatch.setattr(zero_internals, "skip_idle_work", lambda engine, reduces: None)
    train(corpus, tmp_path / "theirs", **options)
    for key in ("loss", "grad_norm"):
        expected = pytest.approx(metrics(tmp_path / "theirs", key), rel=1e-6 if precision == "fp32" else 1e-3)
        assert metrics(tmp_path / "ours", key) == expected
