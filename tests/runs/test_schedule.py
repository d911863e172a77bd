"""The learning rate: DeepSpeed's own curves, and what a new length does to a run that has begun."""

import json
import re

import pytest
import torch
from deepspeed.runtime import lr_schedules
from helpers import ds_json, metrics, resolved, sentences, train, write_jsonl
from hypothesis import given
from hypothesis import strategies as st

from minimind_ds.errors import InputError
from minimind_ds.model.folder import open_model
from minimind_ds.recipe.recipe import Recipe, stated_in
from minimind_ds.zero.deepspeed_file import DeepSpeedFile

PEAK = 1e-3
OWN_PARAMETERS = {
    "WarmupLR": [{}, {"warmup_min_lr": 1e-4}],
    "WarmupDecayLR": [{}, {"warmup_min_lr": 1e-4, "warmup_max_lr": 2e-3}],
    "WarmupCosineLR": [{}, {"warmup_min_ratio": 0.2, "cos_min_ratio": 0.3}],
}


def deepspeeds_rates(kind, params, steps):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=PEAK)
    scheduler, rates = getattr(lr_schedules, kind)(optimizer, **params), []
    for _ in range(steps):
        scheduler.step()
        rates.append(optimizer.param_groups[0]["lr"])
    return rates


@given(
    scheduler=st.sampled_from([(kind, own) for kind, choices in OWN_PARAMETERS.items() for own in choices]),
    shape=st.sampled_from([{}, {"warmup_type": "linear"}, {"warmup_type": "log"}]),
    warmup=st.sampled_from([{}, *({"warmup_num_steps": steps} for steps in (2, 10, 39, 4000))]),
)
def test_a_files_scheduler_gives_the_curve_of_deepspeeds_class(scheduler, shape, warmup):
    kind, own = scheduler
    params = own | shape | warmup | ({} if kind == "WarmupLR" else {"total_num_steps": 40})
    blocks = {"optimizer": {"type": "AdamW", "params": {"lr": PEAK}}, "scheduler": {"type": kind, "params": params}}
    stated = stated_in(DeepSpeedFile.of("ds.json", blocks))
    stated.pop("steps", None)
    recipe = Recipe(**stated, decays_after_warmup=True)
    ours = [recipe.lr * recipe.rate_factor(step + 1, step / 40, 40) for step in range(40)]
    assert ours == pytest.approx(deepspeeds_rates(kind, params, 40), abs=1e-12)


def test_a_run_follows_that_curve_through_a_resume(corpus, tmp_path):
    params = {"warmup_max_lr": PEAK, "warmup_num_steps": 4, "total_num_steps": 12, "last_batch_iteration": -1}
    scheduler = {"type": "WarmupDecayLR", "params": params}
    file = ds_json(tmp_path / "ds.json", scheduler=scheduler, zero={"contiguous_gradients": "true"})
    for stop in (6, None):
        train(corpus, tmp_path / "run", deepspeed_config=file, stop_after=stop)
    assert metrics(tmp_path / "run", "lr") == pytest.approx(deepspeeds_rates("WarmupDecayLR", params, 12))


@pytest.mark.parametrize("schedule", ["linear", "cosine", "wsd"])
def test_every_schedule_reaches_its_peak(corpus, tmp_path, schedule):
    job = resolved(corpus, tmp_path, schedule=schedule, steps=40, warmup_steps=30, lr=PEAK).job
    assert job.schedule.highest_rate_after(0) == pytest.approx(PEAK) and not job.warnings


def test_a_warm_up_that_outlasts_the_run_is_named(corpus, tmp_path):
    (warning,) = resolved(corpus, tmp_path, steps=100, warmup_steps=4000, lr=PEAK).job.warnings
    assert "reaches only 2.5e-05" in warning


@pytest.mark.parametrize("schedule", ["wsd", "linear", "cosine"])
def test_a_run_that_is_ended_early_falls_from_where_it_is(corpus, tmp_path, schedule):
    train(corpus, tmp_path, schedule=schedule, steps=200, stop_after=16, tokens_per_step=32)
    with pytest.raises(InputError, match=r"at or past the length.*--steps 20"):
        train(corpus, tmp_path, steps=16)
    train(corpus, tmp_path, steps=24, stop_after=19)
    train(corpus, tmp_path)
    rates = metrics(tmp_path, "lr")[15:]
    assert rates[1] == pytest.approx(rates[0], rel=0.01)
    assert rates[1:] == sorted(rates[1:], reverse=True) and rates[-1] < 0.15 * rates[0]


def test_a_checkpoint_on_fragments_knows_only_their_length(tmp_path):
    data = write_jsonl(tmp_path / "long.jsonl", [" ".join(sentences(12, seed)) for seed in range(12)])
    options = {"max_seq_len": 256, "tokens_per_step": 256}
    train(data, tmp_path / "run", steps=100, stop_after=3, **options)
    assert open_model(tmp_path / "run").context_length == 128
    train(data, tmp_path / "run", steps=6, **options)
    assert open_model(tmp_path / "run").context_length == 256


def test_training_on_keeps_the_earlier_model_and_states_the_true_peak(corpus, tmp_path, capsys):
    train(corpus, tmp_path, steps=10, lr=0.01)
    earlier = (tmp_path / "model/model.safetensors").read_bytes()
    train(corpus, tmp_path, steps=16)
    assert (tmp_path / "model-step-10/model.safetensors").read_bytes() == earlier
    assert open_model(tmp_path / "model-step-10").weights()
    shown = re.search(r"learning rate (\S+) at most from here on", capsys.readouterr().out)
    assert float(shown[1]) == pytest.approx(max(metrics(tmp_path, "lr")[10:]), rel=0.01)
    assert json.loads((tmp_path / "run.json").read_text())["model_step"] == 16
