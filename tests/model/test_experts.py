import json
from dataclasses import replace
from pathlib import Path
from typing import get_args

import pytest
import torch
from helpers import VARIANTS, lively, metrics, on_ranks, same_weights, settings, train
from hypothesis import given
from hypothesis import strategies as st
from stages import stage_flags

from minimind_ds import Objective, run_training, target_log_probabilities
from minimind_ds.checks.check_worker import first_step_errors
from minimind_ds.data.sample.collate import batch_of
from minimind_ds.data.sample.examples import Segment
from minimind_ds.errors import InputError
from minimind_ds.model import grouped_matmul
from minimind_ds.model.attention import DocumentBounds
from minimind_ds.model.feed_forward import STRAIGHT_THROUGH_SHARE
from minimind_ds.model.folder import open_model
from minimind_ds.model.hf_config import to_config
from minimind_ds.model.layers import saved_tensors
from minimind_ds.model.presets import PRESETS
from minimind_ds.model.transformer import Transformer, initial_weights
from minimind_ds.objectives import balance
from minimind_ds.objectives.next_token import NextToken
from minimind_ds.report.diagnosis import collapsed_experts
from minimind_ds.report.page import write_report
from minimind_ds.runs.checkpoint import read_checkpoint

SHARED = replace(PRESETS["tiny"], **VARIANTS["top 2 and shared"])


def config_of(shape, folder):
    (folder / "config.json").write_text(json.dumps(to_config(shape)))
    return folder / "config.json"


def test_the_active_parameters_are_upstreams():
    assert [PRESETS[name].active_parameters for name in ("145m-moe", "198m-moe")] == [91_945_600, 63_936_768]


@given(
    st.lists(st.integers(0, 3), min_size=1, max_size=70),
    st.integers(1, 5),
    st.sampled_from(get_args(grouped_matmul.Way)),
)
def test_every_way_gives_each_token_its_own_expert(chosen, repeats, way):
    chosen, generator = torch.tensor(chosen * repeats), torch.Generator().manual_seed(0)
    x, weights = inputs = [
        torch.randn(size, generator=generator).requires_grad_() for size in ((len(chosen), 4), (4, 8, 4))
    ]
    grouping = grouped_matmul.group(chosen, 4, way)
    by_expert = torch.zeros(grouping.rows, 4).index_copy(0, grouping.slots, x)
    got = grouped_matmul.grouped_linear(by_expert, weights, grouping)[grouping.slots]
    wanted = (weights[chosen] @ x[:, :, None])[:, :, 0]
    torch.testing.assert_close(got, wanted)
    torch.testing.assert_close(
        *(torch.autograd.grad(one.square().sum(), inputs) for one in (got, wanted)), atol=1e-4, rtol=1e-4
    )


def test_a_cpu_meets_few_matmul_shapes_and_pads_little():
    groupings = [
        grouped_matmul.group((torch.arange(2048) < first).long(), 4, "stretches") for first in range(0, 2048, 7)
    ]
    assert len({count for grouping in groupings for count in grouping.counts.tolist()}) <= 65
    assert max(grouping.rows for grouping in groupings) < 2048 * 1.07
    assert grouped_matmul.group(torch.arange(4096) % 128, 128, "stretches").rows < 4096 * 1.07


def test_a_top_1_router_learns_from_the_text_and_padding_counts_for_nothing(tokenizer):
    model = Transformer(PRESETS["tiny-moe"], lively(PRESETS["tiny-moe"]))
    tokens = torch.randint(512, (2, 20), generator=torch.Generator().manual_seed(0)).numpy()
    tight, padded = (
        NextToken().sums_with_balance(model, batch_of([[Segment(*tokens)]], *size)) for size in ((1, 20), (3, 64))
    )
    torch.testing.assert_close(tight, padded)
    assert sum(load for name, load in tight.items() if name.startswith("expert_load/0")) == pytest.approx(20)

    with model.recording_routings() as routings:
        model(torch.tensor(tokens[:1]), DocumentBounds(torch.arange(20)[None]))
    usual = [4 * (routing[:, 0].mean(0) * routing[:, 1].mean(0)).sum() for routing in routings]
    torch.testing.assert_close(tight["balance_loss"] / 20, sum(usual) / 2)
    entropies = [torch.distributions.Categorical(routing[:, 0]).entropy().mean() for routing in routings]
    torch.testing.assert_close(tight["router_entropy"] / 20, sum(entropies) / 2)

    tight["loss"].backward()
    routers = [saved for saved in saved_tensors(model) if saved.role == "routers"]
    assert all(router.gradient().norm() / STRAIGHT_THROUGH_SHARE > 0.1 for router in routers)


def test_a_users_objective_gets_the_balance_loss(corpus, tmp_path):
    class Mine(Objective):
        name = "mine"

        def sums(self, model, batch):
            return {"loss": -target_log_probabilities(model, batch).sum()}

    train(corpus, tmp_path / "built in", model="tiny-moe", steps=2)
    run_training(settings(corpus, tmp_path / "mine", model="tiny-moe", steps=2), objective=Mine())
    for name in ("balance_loss", "grad_norm"):
        assert metrics(tmp_path / "mine", name)[0] == pytest.approx(metrics(tmp_path / "built in", name)[0], rel=1e-4)


def test_a_certain_router_has_a_finite_gradient(tokenizer):
    weights = lively(PRESETS["tiny-moe"])
    weights["model.layers.0.mlp.gate.weight"] *= 1e5
    model, objective = Transformer(PRESETS["tiny-moe"], weights), NextToken()
    objective.routing_weights = balance.NEW_TOP_1_WEIGHTS
    tokens = torch.arange(40).view(2, 20).numpy()
    objective.total_loss(objective.sums_with_balance(model, batch_of([[Segment(*tokens)]], 1, 24))).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_a_new_top_1_router_commits_and_stays_in_balance(corpus, tmp_path, monkeypatch):
    train(corpus, tmp_path / "ours", model="tiny-moe", steps=60)
    monkeypatch.setattr(balance, "NEW_TOP_1_WEIGHTS", balance.NEW_TOP_1_WEIGHTS | {"router_entropy": 0})
    train(corpus, tmp_path / "balance alone", model="tiny-moe", steps=60)
    ours, plain = (metrics(tmp_path / name)[-1] for name in ("ours", "balance alone"))
    assert ours["router_entropy"] < 0.7 * plain["router_entropy"]
    assert not list(collapsed_experts(ours["expert_load"]))
    assert balance.routing_weights(PRESETS["tiny-moe"].experts, from_model=True) == {"balance_loss": 0.01}


@pytest.mark.parametrize("shape", [PRESETS["tiny-moe"], SHARED])
def test_a_mixture_starts_with_the_dense_models_attention(shape):
    dense = initial_weights(replace(PRESETS["tiny"], intermediate_size=shape.active_width), seed=3)
    mixture = initial_weights(shape, seed=3)
    assert all(mixture[name].equal(tensor) for name, tensor in dense.items() if ".mlp." not in name)


def runs(corpus, files, folder):
    """Pretraining both kinds, and each later stage. One short row leaves experts, and whole ranks, with no tokens."""
    base = {"init_from": Path(folder) / "base"}
    return {
        "top 1": {"data": corpus, "model": "tiny-moe", "steps": 2, "max_seq_len": 8, "tokens_per_step": 8},
        "shared": {"data": corpus, "model": Path(folder) / "config.json", "steps": 2, "tokens_per_step": 160},
        **{stage: stage_flags(stage, files) | base for stage in ("dpo with lora", "distillation", "grpo")},
    }


def on_other_layouts(corpus, files, folder):
    for number, (name, options) in enumerate(runs(corpus, files, folder).items()):
        for zero in (1, 2, 3) if number < 2 else (number - 1,):
            layout = {"deepspeed_config": f"zero{zero}.json", "batching": "bucketed", "micro_batch_size": 1}
            train(out=Path(folder) / f"{name}-{zero}", **options, **layout, gradient_checkpointing=zero == 3)


def test_every_objective_has_the_same_update_on_any_split(corpus, chats, stage_files, tmp_path):
    train(
        chats,
        tmp_path / "base",
        model=config_of(SHARED, tmp_path),
        tokenizer=stage_files / "chat",
        steps=2,
        max_seq_len=96,
    )
    on_ranks(3, on_other_layouts, corpus, stage_files, tmp_path)
    for name, options in runs(corpus, stage_files, tmp_path).items():
        train(out=tmp_path / name, **options, save_every=1)
        assert first_step_errors(tmp_path / name).gradient < 1e-5
        others = list(tmp_path.glob(f"{name}-?"))
        assert others
        for other in others:
            for key in ("loss", "balance_loss", "router_entropy", "grad_norm"):
                assert metrics(other, key) == pytest.approx(metrics(tmp_path / name, key), rel=1e-4, abs=1e-6), other
    adapters = read_checkpoint(tmp_path / "dpo with lora/checkpoints/step-2").tensors()
    assert all("self_attn" in name for name in adapters if "lora" in name)
    with pytest.raises(InputError, match="only attention takes adapters"):
        train(out=tmp_path / "no", **runs(corpus, stage_files, tmp_path)["dpo with lora"], lora_targets=["up_proj"])


def test_the_plan_counts_all_experts_and_their_padding(cli):
    dense, mixture = (
        cli("plan", "--model", name, "--card", 3090, "--tokens", "1B", "--json") for name in ("64m", "198m-moe")
    )
    assert mixture["memory_bytes"]["weights"] == 4 * 198_416_640
    assert 1.1 < mixture["estimated_seconds"] / dense["estimated_seconds"] < 1.19


def test_the_memory_guard_and_offload_change_no_loss(corpus, tmp_path, capsys):
    options = {"model": "tiny-moe", "steps": 3, "tokens_per_step": 128, "micro_batch_size": 4}
    train(corpus, tmp_path / "plain", **options)
    train(corpus, tmp_path / "tight", **options, memory_limit="1MB", deepspeed_config="zero2_offload.json")
    assert "gradient checkpointing" in capsys.readouterr().err
    assert metrics(tmp_path / "tight", "loss") == pytest.approx(metrics(tmp_path / "plain", "loss"), rel=1e-4)


def test_a_resume_is_exact_and_the_report_shows_the_load(corpus, tmp_path):
    for out, stop in (("whole", None), ("parts", 2), ("parts", None)):
        train(corpus, tmp_path / out, model=config_of(SHARED, tmp_path), steps=4, stop_after=stop)
    assert same_weights(tmp_path / "whole", tmp_path / "parts")
    [run] = write_report([tmp_path / "parts"], tmp_path / "report.html")
    assert [sum(shares) for shares in run.expert_load] == pytest.approx([1, 1], abs=1e-3)
    assert f"<td>{100 * run.expert_load[1][3]:.1f}%</td>" in (tmp_path / "report.html").read_text()
    assert not list(collapsed_experts(run.expert_load))
    [(_, advice)] = collapsed_experts([[0.25] * 4, [0.5, 0.49, 0.0, 0.01]])
    assert "expert 2 of layer 1, expert 3 of layer 1" in advice


@pytest.mark.parametrize("shape", [PRESETS["tiny-moe"], replace(SHARED, heads=8, head_dim=4)])
def test_upstreams_pth_both_ways(shape, tokenizer, tmp_path, cli):
    torch.save(lively(shape), tmp_path / "theirs.pth")
    tokenizer.save(tmp_path)
    assert open_model(tmp_path / "theirs.pth").shape == shape
    cli("export", tmp_path / "theirs.pth", "--tokenizer", tmp_path, "--out", tmp_path / "folder")
    cli("export", tmp_path / "folder", "--out", tmp_path / "ours.pth", "--dtype", "f32")
    ours = torch.load(tmp_path / "ours.pth", weights_only=True)
    assert {"model.layers.1.mlp.gate.weight", "model.layers.1.mlp.experts.3.up_proj.weight"} < set(ours)
    assert all(ours[name].equal(tensor) for name, tensor in lively(shape).items())


def test_compiled_in_bf16_it_passes_its_own_check(corpus, tmp_path, capsys):
    for name, changes in {"fast": {"compile": True, "precision": "bf16"}, "plain": {}}.items():
        train(
            corpus,
            tmp_path / name,
            model=config_of(replace(PRESETS["tiny-moe"], layers=1), tmp_path),
            steps=2,
            **changes,
        )
    assert "warning" not in capsys.readouterr().err
    assert metrics(tmp_path / "fast", "loss") == pytest.approx(metrics(tmp_path / "plain", "loss"), rel=0.02)
