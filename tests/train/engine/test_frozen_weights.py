import numpy as np
import torch
from helpers import on_ranks

from minimind_ds.data.sample.collate import batch_of
from minimind_ds.data.sample.examples import Segment
from minimind_ds.model.presets import PRESETS
from minimind_ds.model.transformer import Transformer, initial_weights
from minimind_ds.objectives.next_token import NextToken
from minimind_ds.recipe.recipe import Recipe
from minimind_ds.runtime.cluster import join
from minimind_ds.runtime.signals import StopRequest
from minimind_ds.train.engine.engine import Engine

SHAPE = PRESETS["tiny"]


def frozen_weights_are_loaded_used_and_kept():
    wanted, objective = initial_weights(SHAPE, 1), NextToken()
    frozen = {name for name in wanted if "embed" in name or name.split(".")[-2] in ("q_proj", "k_proj", "v_proj")}
    batch = batch_of([[Segment(np.arange(9), np.arange(1, 10))]], 1, 16)
    loss = objective.sums(Transformer(SHAPE, wanted), batch)["loss"]
    with join(StopRequest()) as cluster:
        for stage in (2, 3):
            model = Transformer(SHAPE, initial_weights(SHAPE, 0))
            for module in (model.lm_head, *(block.self_attn.qkv_proj for block in model.model.layers)):
                module.requires_grad_(False)
            config = {"train_micro_batch_size_per_gpu": 1, "zero_allow_untested_optimizer": True}
            config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 10_000}
            engine = Engine(model, objective, config, Recipe("muon", 1e-2), "fp32", cluster)
            engine.load(wanted if cluster.is_leader else {}, {})
            with engine.accumulating():
                torch.testing.assert_close(engine.accumulate(batch, 18, is_last=True)["loss"], loss)
            assert engine.update(1e-2, 0, sum(cluster.gather(float(engine.squared_norm()))))
            assert {name for name, got in engine.weights().items() if torch.equal(got, wanted[name])} == frozen
            assert not {name.rpartition(".")[0] for name in engine.moments()} & frozen
            engine.close()


def test_on_two_ranks():
    on_ranks(2, frozen_weights_are_loaded_used_and_kept)
