"""Each use of DeepSpeed's internals, held against its public getters."""

import os

import torch
from helpers import on_ranks

from minimind_ds.config.recipe import Recipe
from minimind_ds.model.presets import PRESETS
from minimind_ds.model.transformer import Transformer, initial_weights
from minimind_ds.train import zero_internals
from minimind_ds.train.cluster import join
from minimind_ds.train.engine import Engine
from minimind_ds.train.signals import StopRequest

SHAPE = PRESETS["tiny"]


def internals_match_the_public_api():
    with join(StopRequest()) as cluster:
        import deepspeed

        for stage, round_robin in ((1, False), (2, True), (3, False)):
            zero = {"stage": stage, "round_robin_gradients": round_robin, "reduce_bucket_size": 10_000}
            config = {"train_micro_batch_size_per_gpu": 1, "zero_allow_untested_optimizer": True}
            config |= {"zero_optimization": zero, "fp16": {"enabled": True}}
            model = Transformer(SHAPE, initial_weights(SHAPE, 0))
            engine = Engine(model, config, Recipe("muon", 1e-3), "fp16", cluster)
            wanted = initial_weights(SHAPE, 1)
            engine.load(wanted if cluster.is_leader else {}, {"cur_scale": 1.0})
            for name, parameter in model.named_parameters():
                master = deepspeed.utils.safe_get_full_fp32_param(parameter).cpu()
                assert round_robin or torch.equal(master, wanted[name])
                with deepspeed.zero.GatheredParameters(parameter):
                    assert torch.equal(parameter.cpu(), wanted[name].half())
            assert all(torch.equal(tensor, wanted[name]) for name, tensor in engine.weights().items())
            assert engine.loss_scaler()["cur_scale"] == engine.deepspeed.optimizer.loss_scale == 1
            assert not zero_internals.loss_scale_can_fall(engine.deepspeed)
            engine.close()
    assert not os.listdir(os.environ["TORCH_EXTENSIONS_DIR"])  # noqa: PTH208


def test_on_three_ranks_and_with_no_op_compiled(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    on_ranks(3, internals_match_the_public_api)
