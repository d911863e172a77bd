"""What travels between ranks: how much, by which routes, and that every rank ends with the same weights."""

import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from helpers import ds_json, metrics, on_ranks, same_weights, train
from hypothesis import given
from hypothesis import strategies as st
from stages import STAGES, stage_flags

from minimind_ds.checks.check_worker import first_step_errors
from minimind_ds.config.compression import BLOCK, LEVELS, bytes_a_value
from minimind_ds.config.settings import JobSettings
from minimind_ds.errors import InputError
from minimind_ds.model.presets import PRESETS
from minimind_ds.model.transformer import Transformer
from minimind_ds.objectives.next_token import NextToken
from minimind_ds.recipe.link import Link, Load
from minimind_ds.run_files import read_run
from minimind_ds.runs.checkpoint import read_checkpoint
from minimind_ds.runs.compression import Choice, stated_choice, timed_choice
from minimind_ds.runtime.routes import Routes
from minimind_ds.train.engine import codec, exchange
from minimind_ds.train.engine.engine import Engine
from minimind_ds.train.engine.ownership import dealt_out
from minimind_ds.zero import deepspeed_file

PARAMETERS = PRESETS["tiny"].parameters
STEP = {"tokens_per_step": 8 * 32, "micro_batch_size": 1}
# The relative error that rounding to that many bits may have.
ERRORS = {32: 1e-5, 16: 0.004, 8: 0.012, 4: 0.12, 2: 0.39}


@given(bits=st.sampled_from(list(ERRORS)), size=st.sampled_from([1e-12, 1.0, 1e9]), seed=st.integers(0, 99))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_is_small_and_unbiased_at_any_scale_and_with_outliers(dtype, bits, size, seed):
    values = torch.randn(300, BLOCK, generator=torch.Generator().manual_seed(seed)) ** 3 * size
    rows = codec.encode(values, bits, dtype)
    decoded = codec.decode(rows, bits, dtype).double()
    assert bits == 8 or torch.equal(decoded, codec.decode(rows, bits, torch.float32).double())
    assert rows.nbytes == values.numel() * bytes_a_value(bits)
    assert (decoded - values).norm() < ERRORS[bits] * values.double().norm()
    assert (decoded * values).sum() / values.double().square().sum() == pytest.approx(1, abs=2e-3)


@pytest.mark.parametrize("bits", ERRORS)
def test_zeros_stay_zeros_and_what_is_not_finite_stays_so(bits):
    values = torch.zeros(3, BLOCK)
    values[1, 5], values[2, 7] = torch.inf, torch.nan
    decoded = codec.decode(codec.encode(values, bits, torch.bfloat16), bits, torch.bfloat16)
    assert not decoded[0].any() and not decoded[1:].isfinite().all(dim=1).any()


@given(sizes=st.lists(st.integers(1, 4), min_size=2, max_size=4))
def test_each_owner_has_one_relay_in_each_other_node(sizes):
    ranks = iter(range(sum(sizes)))
    nodes = [[next(ranks) for _ in range(size)] for size in sizes]
    routes = [Routes.of(rank, nodes) for rank in range(sum(sizes))]
    for own in routes:
        assert own.relays == [other.rank for other in routes if own.rank in other.served[other.rank][:-1]]
        assert len(own.relays) == len(nodes) - 1


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_the_26m_models_matrices_are_dealt_out_evenly(ranks):
    _, padding = dealt_out(Transformer(PRESETS["26m"], None, "meta"), list(range(ranks)))
    assert sum(one.numel() for one in padding) < BLOCK * ranks


def with_watched_weights():
    """Every rank's weights are compared before each evaluation and checkpoint."""
    await_weights = Engine.await_weights

    def watched(engine):
        await_weights(engine)
        own = torch.cat([parameter.detach().flatten() for parameter in engine._model.parameters()])
        first = own.clone()
        dist.broadcast(first, 0)
        assert torch.equal(own, first)

    Engine.await_weights = watched


def every_level(corpus, folder, nodes):
    exchange.buckets_for = lambda layers, parameters: layers  # as a real model has them
    with_watched_weights()
    for name, level in LEVELS.items():
        out = Path(folder) / name
        train(corpus, out, steps=4, stop_after=1, compression=name, **STEP)
        assert first_step_errors(out).gradient < 2 * ERRORS[level.gradient_bits], name
        train(corpus, out)
        train(corpus, whole := Path(folder) / f"whole-{name}", steps=4, compression=name, **STEP)
        assert same_weights(out, whole), name
        if max(nodes) == 1:
            wanted = PARAMETERS * (1 - 1 / len(nodes)) * sum(map(bytes_a_value, level[:2]))
            assert metrics(out, "sent_bytes") == pytest.approx([wanted] * 4, rel=0.1), name


@pytest.mark.parametrize("nodes", [[1, 1], [1, 1, 1], [2, 2], [2, 1]], ids=str)
def test_every_level_on_every_layout(corpus, tmp_path, nodes):
    on_ranks(nodes, every_level, corpus, tmp_path, nodes)
    train(corpus, tmp_path / "alone", steps=4, **STEP)
    exact = metrics(tmp_path / "alone", "loss")
    assert metrics(tmp_path / "none", "loss") == pytest.approx(exact, abs=1e-5)
    assert all(metrics(tmp_path / name, "loss") == pytest.approx(exact, abs=0.05) for name in LEVELS)


def test_a_resume_on_other_ranks_takes_the_exact_weights(corpus, tmp_path, monkeypatch):
    on_ranks(2, stop_while_compressed, corpus, tmp_path)
    saved, loaded, load = read_checkpoint(tmp_path / "checkpoints/step-2").tensors(), {}, Engine.load

    def watched(engine, *arguments):
        load(engine, *arguments)
        loaded.update(engine.weights())

    monkeypatch.setattr(Engine, "load", watched)
    assert train(corpus, tmp_path).status == "finished"
    assert all(torch.equal(tensor, saved[f"{name}.master"]) for name, tensor in loaded.items())
    assert not all(torch.equal(tensor, saved[name]) for name, tensor in loaded.items())


def stop_while_compressed(corpus, folder):
    train(corpus, folder, steps=4, stop_after=2, compression="int4", **STEP)


def every_stage(corpus, stage_files, folder):
    with_watched_weights()
    cases = {stage: stage_flags(stage, Path(stage_files)) for stage in STAGES}
    cases["experts"] = {"data": corpus, "model": "tiny-moe", "steps": 2, **STEP}
    for name, flags in cases.items():
        train(out=(out := Path(folder) / name), **flags, compression="int8", stop_after=1)
        assert 1e-4 < first_step_errors(out).gradient < 2 * ERRORS[8], name
        assert train(out=out, **flags).status == "finished"


def test_every_stage_can_be_compressed(corpus, stage_files, tmp_path):
    on_ranks(2, every_stage, corpus, stage_files, tmp_path)


class Accident(NextToken):
    """On the last rank, the backward pass of step 2 fails once it has reached the embedding."""

    name = "accident"

    def __init__(self, kind):
        self.kind, self._passes = kind, 0

    def sums(self, model, batch):
        self._passes += torch.is_grad_enabled()
        if self._passes != 2 or dist.get_rank() == 0:
            return super().sums(model, batch)

        def fail(gradient):
            if self.kind == "memory":
                raise torch.OutOfMemoryError("out of memory")
            return gradient * torch.nan

        def on_output(module, inputs, output):
            output.register_hook(fail)
            hook.remove()

        hook = model.model.embed_tokens.register_forward_hook(on_output)
        return super().sums(model, batch)

    def trial_loss(self, model, batch):
        return NextToken().trial_loss(model, batch)


def accidents(corpus, folder):
    exchange.buckets_for = lambda layers, parameters: layers
    with_watched_weights()
    step = {"steps": 3, "tokens_per_step": 4 * 32, "micro_batch_size": 2}
    train(corpus, Path(folder) / "nan", Accident("nan"), compression="int4", **step)
    train(corpus, Path(folder) / "memory", Accident("memory"), **step)
    train(corpus, Path(folder) / "healthy", **step)


def test_an_accident_after_some_buckets_have_left(corpus, tmp_path):
    output = on_ranks(2, accidents, corpus, tmp_path)
    assert [step.get("skipped") for step in metrics(tmp_path / "nan")] == [None, "non_finite", None]
    assert "another rank ran out of memory" in output
    for key in ("loss", "grad_norm"):
        assert metrics(tmp_path / "memory", key) == pytest.approx(metrics(tmp_path / "healthy", key), abs=1e-5)


def files(corpus, folder):
    own = ds_json(Path(folder) / f"{os.environ['RANK']}.json", communication_data_type="bf16")
    for name, file in (("bf16", own), ("offload", "zero2_offload.json")):
        train(corpus, Path(folder) / name, steps=2, deepspeed_config=file, **STEP)


def test_a_files_data_type_is_honoured_and_offload_says_what_it_lacks(corpus, tmp_path):
    output = on_ranks(2, files, corpus, tmp_path)
    assert metrics(tmp_path / "bf16", "sent_bytes") == pytest.approx([2 * PARAMETERS] * 2, rel=0.02)
    assert "communication_data_type is bf16" in read_run(tmp_path / "bf16")["summary"]["link"]
    assert min(metrics(tmp_path / "offload", "sent_bytes")) >= 6 * PARAMETERS
    assert "with offload, DeepSpeed's own collectives run" in output


def choice(file="zero2_auto.json", precision="bf16", ranks=2, **flags):
    return stated_choice(JobSettings(**flags), deepspeed_file.load(file), precision, ranks)


def test_what_the_settings_decide_alone():
    assert choice() is None and choice(precision="fp32") is None  # the latter is a device without bf16
    assert stated_choice(JobSettings(precision="fp32"), deepspeed_file.load("zero2.json"), "fp32", 2).level == "none"
    assert choice(ranks=1, compression="int4").describe() == ""
    for case in ({"file": "zero3.json"}, {"file": "zero2_offload.json"}, {"precision": "fp16"}):
        assert choice(**case).level is None
        with pytest.raises(InputError, match="--compression int4 cannot go with"):
            choice(**case, compression="int4")


LOAD = Load(PRESETS["26m"], None, nodes=2, seconds=0.1, micro_batches=1, device_type="cuda")


@given(gbits=st.lists(st.floats(0.01, 1000), min_size=2, max_size=2), nodes=st.integers(2, 16))
def test_a_faster_link_never_gets_fewer_bits(gbits, nodes):
    slow, fast = (replace(LOAD, nodes=nodes).best_compression(Link(one * 1e9 / 8)) for one in sorted(gbits))
    assert list(LEVELS).index(fast) <= list(LEVELS).index(slow)


def test_auto_is_exact_on_a_fast_link_and_is_kept_on_the_same_ranks():
    def on(gbit):
        return lambda: (LOAD, Link(gbit * 1e9 / 8))

    slow = Choice.model_validate_json(timed_choice(None, [1, 1], on(1)).model_dump_json())
    assert slow.level.startswith("int") and "1.0 Gbit/s" in slow.describe()
    assert timed_choice(slow, [1, 1], on(400)) == slow
    assert timed_choice(slow, [2, 2], on(400)).level == "none"


def test_plan_counts_the_link(cli):
    def plan(*flags):
        return cli("plan", "--tokens", "330M", "--card", "3090", "--json", *flags)

    one, exact = plan(), plan("--nodes", 2, "--link", "1Gbit", "--compression", "none")
    slow, fast = (plan("--nodes", 2, "--link", link) for link in ("1Gbit", "400Gbit"))
    assert exact["communication"]["sent_bytes"] == 4 * PRESETS["26m"].parameters
    assert fast["communication"]["compression"] == "none" != slow["communication"]["compression"]
    seconds = [each["estimated_seconds"] for each in (fast, slow, one, exact)]
    assert seconds == sorted(seconds)
    wide = plan("--nodes", 2, "--ranks", 8, "--link", "1Gbit", "--compression", "none")
    assert wide["communication"]["sent_bytes"] == exact["communication"]["sent_bytes"]
    assert "and adds" in cli("plan", "--model", "demo", "--nodes", 2, "--link", "26Mbit", "--step-time", "0.3s")
