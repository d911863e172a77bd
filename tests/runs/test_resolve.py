"""What a run chooses when nobody says: the step, the micro-batch, the rate, the length."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from helpers import ds_json, metrics, resolved, sentences, train, write_jsonl
from hypothesis import given
from hypothesis import strategies as st

from minimind_ds.errors import InputError
from minimind_ds.model.folder import open_model
from minimind_ds.model.presets import PRESETS
from minimind_ds.objectives.objective import Watch
from minimind_ds.objectives.reinforcement import GRPO
from minimind_ds.recipe import optimizers
from minimind_ds.recipe.recipe import Pretraining
from minimind_ds.recipe.sizing import Epoch
from minimind_ds.recipe.stages import FINE_TUNING, Base, Defaults
from minimind_ds.runs.merge import merge
from minimind_ds.runs.method import Method
from minimind_ds.runs.resolve import Hardware, resolve, rules_for
from minimind_ds.runs.statistics import RunStatistics
from minimind_ds.train.evaluator import Outcome
from minimind_ds.train.guards.verdict import shortfall

CARD = Hardware(1, ["bf16"], "cuda", memory_limit=20 * 10**9)
EPOCH = Epoch(rows=2_000_000, targets=10**9, max_seq_len=512)


FINE_TUNE = {"kind": "chat", "base": Base()}


def job(file="zero2_auto.json", hardware=CARD, stats=None, **flags):
    merged = merge({"deepspeed_config": file, **flags})
    known = {"shape": PRESETS["26m"], "method": Method.choose(merged.settings), "epoch": EPOCH}
    return resolve(rules_for(merged, RunStatistics(**known | (stats or {}))), hardware)


def settled(out):
    return json.loads((out / "run.json").read_text())["settings"]


@given(ranks=st.integers(1, 64), gigabytes=st.integers(1, 140), tokens=st.integers(1, 10**12), cpu=st.booleans())
def test_the_step_and_the_recipe_never_depend_on_the_hardware(ranks, gigabytes, tokens, cpu):
    hardware = Hardware(ranks, [] if cpu else ["fp16"], "cpu" if cpu else "cuda", gigabytes * 10**9)
    there, here = job(hardware=hardware, tokens=tokens), job(tokens=tokens)
    assert there.schedule == here.schedule
    assert job(hardware=hardware, steps=tokens).schedule == job(steps=tokens).schedule
    rows = there.size.micro_batch_size
    memory = sum(there.memory_estimate.state_bytes().values()) + there.memory_estimate.activation_bytes(
        rows, False, "cuda"
    )
    assert rows == 1 or cpu or memory <= hardware.memory_limit
    assert not [warning for warning in there.warnings if "far from" in warning]
    assert there.size.rows_per_step >= ranks or "too small to fill" in there.warnings[0]


def test_longer_runs_get_larger_steps_and_wider_models_lower_rates():
    steps = [job(tokens=10**power).schedule.tokens_per_step for power in range(6, 12)]
    assert steps == sorted(set(steps))
    assert job(tokens=10**5).schedule.tokens_per_step == 4 * 512  # below that, Muon's own work would be most of a step
    rates = [optimizers.OPTIMIZERS["muon"].pretraining_rate(width, 65536) for width in (128, 512, 768)]
    assert rates == sorted(set(rates), reverse=True)


def test_the_micro_batch_fills_the_card_and_accumulation_follows():
    small, large = (job(hardware=replace(CARD, memory_limit=size * 10**9)).size for size in (3, 20))
    assert small.rows_per_step == large.rows_per_step == large.micro_batch_size
    assert 16 <= small.micro_batch_size <= 32 and small.accumulation_steps > 1


AUTO = {"train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto"}


@pytest.mark.parametrize(
    ("keys", "flags", "rows", "micro_batch"),  # on two ranks; a step of None is the rule's
    [
        (AUTO, {}, None, 64),
        (AUTO | {"train_micro_batch_size_per_gpu": 4}, {}, None, 4),
        (AUTO | {"gradient_accumulation_steps": 3}, {}, 48, 8),
        (AUTO | {"train_batch_size": 40}, {}, 40, 20),
        (AUTO, {"steps": 100}, 16, 8),
        (AUTO, {"steps": 100, "micro_batch_size": 3}, 16, 3),
        (AUTO, {"accumulation_steps": 5}, 80, 8),
        (AUTO, {"tokens_per_step": 5120}, 10, 5),
        ({}, {}, 16, 8),
        ({"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 3}, {}, 24, 4),
        ({"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 3}, {"tokens_per_step": "auto"}, None, 4),
        ({"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 3}, {"micro_batch_size": "auto"}, 24, 12),
    ],
)
def test_numbers_stay_in_force(tmp_path, keys, flags, rows, micro_batch):
    size = job(ds_json(tmp_path / "ds.json", **keys), replace(CARD, ranks=2), **flags).size
    assert (size.rows_per_step, size.micro_batch_size) == (rows or job().size.rows_per_step, micro_batch)


def test_the_step_size_warning_names_the_step_that_auto_takes():
    (warning,) = job("zero2.json", tokens="10B").warnings
    assert f"far from the {job(tokens='10B').schedule.tokens_per_step:,} " in warning
    assert not job(steps=5).warnings


def test_the_same_step_has_the_same_recipe_under_any_file():
    assert job("zero3.json", tokens_per_step=4096).schedule == job(tokens_per_step=4096).schedule
    assert job("zero3.json", steps=7).schedule == job(steps=7).schedule


def test_a_small_fine_tune_gets_enough_steps_and_a_large_one_an_epoch():
    small = Epoch(rows=7, targets=2500, max_seq_len=1024)
    assert job(stats=FINE_TUNE | {"epoch": small}).schedule.total_steps >= FINE_TUNING.min_steps
    assert job(stats=FINE_TUNE | {"epoch": small}, epochs=1).schedule.total_steps == 7
    assert job(stats=FINE_TUNE).schedule.recipe.length == 1


def test_copies_count_as_epochs():
    tiny = FINE_TUNE | {"epoch": Epoch(rows=2, targets=700, max_seq_len=1024)}
    lengths = [job(stats=tiny | {"distinct_share": share}).config.recipe.length for share in (1, 0.5, 0.1)]
    assert lengths == [8, 4, 1]


def test_a_new_model_is_pretrained_even_if_conversations_prevail():
    assert (Defaults("chat", 512).name, Defaults("chat", 512, Base()).name) == ("pretraining", "fine-tuning")


@pytest.mark.parametrize(
    ("kind", "width", "pretraining", "lora", "optimizer", "rate"),
    [
        ("chat", 128, Pretraining("muon", 4e-3), False, "muon", 4e-3),
        ("chat", 128, Pretraining("muon", 6e-3), False, "muon", 4e-3),
        ("chat", 512, Pretraining("adamw", 5e-4), False, "adamw", 5e-4),
        ("pairs", 128, Pretraining("muon", 4e-3), False, "muon", 4e-4),
        ("prompts", 128, Pretraining("muon", 4e-3), False, "muon", 8e-4),
        ("chat", 128, Pretraining("muon", 4e-3), True, "muon", 5e-3),
        ("chat", 576, None, False, "adamw", 1e-4),
        ("chat", 576, None, True, "adamw", 1e-3),
        ("prompts", 1152, None, False, "adamw", 1.5e-5),
        ("text", 576, None, False, "muon", 3e-4),
        ("text", 576, None, True, "adamw", 1e-3),
    ],
)
def test_a_later_stage_goes_by_its_base(kind, width, pretraining, lora, optimizer, rate):
    defaults = Defaults(kind, width, Base(pretraining), lora)
    assert (defaults.optimizer, defaults.rate(optimizer, step_tokens=2048)) == (optimizer, rate)


def test_a_model_passes_on_how_it_was_pretrained(corpus, chats, tmp_path):
    train(corpus, tmp_path / "pre", steps=2, lr=1e-3)
    train(chats, tmp_path / "chat", init_from=tmp_path / "pre", steps=2, stop_after=1, lr=1e-5, max_seq_len=96)
    shutil.rmtree(tmp_path / "pre")
    train(chats, tmp_path / "chat", max_seq_len=None)
    recipe = resolved(chats, tmp_path / "again", init_from=tmp_path / "chat", max_seq_len=None).config.recipe
    assert (recipe.optimizer, recipe.lr) == ("muon", 1e-3)


@pytest.mark.parametrize(
    ("fifths", "held_out", "words"),
    [
        ([4.2, 1.5, 1.2, 1.0, 0.94], 0.92, "far from converged"),
        ([1.5, 0.5, 0.17, 0.08, 0.02], 0.01, None),
        ([2.2, 1.7, 1.62, 1.6, 1.58], 1.6, None),
        ([3.0, 2.0, 1.2, 0.6, 0.3], 2.0, None),  # it overfits, so more training would do harm
        ([5.0] * 5, 4.99, "gained nothing"),
    ],
)
def test_a_run_that_falls_short_says_so(fifths, held_out, words):
    outcome = Outcome(Watch(), {"loss": 5.0}, {"loss": held_out}, 40, "40 conversations")
    said = shortfall(outcome, np.repeat(fifths, 10), lr=1e-4)
    assert (words in said and "--lr 0.0003" in said) if words else said is None


def test_a_falling_loss_with_few_held_out_examples_may_be_learning_by_heart():
    outcome = Outcome(Watch(), {"loss": 1.9}, {"loss": 0.49}, 2, "2 conversations")
    said = shortfall(outcome, np.repeat([1.6, 1.4, 1.2, 1.0, 0.9], 10), lr=1e-4)
    assert "by heart: 2 conversations for validation are too few to tell" in said


@pytest.mark.parametrize(("reward", "words"), [(0.55, "gained nothing"), (0.7, "20 prompts are too few"), (0.9, None)])
def test_a_gain_that_few_prompts_cannot_show_is_not_called_nothing(reward, words):
    start, end = ({"loss": -mean, "reward": mean, "reward_deviation": 0.5} for mean in (0.5, reward))
    said = shortfall(Outcome(GRPO.watch, start, end, 20, "20 prompts"), np.zeros(50), lr=1e-4)
    assert words in said if words else said is None


@pytest.mark.parametrize(
    ("flags", "beta2", "decay_share"),
    [
        ({"tokens": 10**5}, 0.99, 0.7),
        ({"tokens": 10**10}, 0.98, 0.7),
        ({"tokens": 10**10, "decay_share": 0.2}, 0.98, 0.2),
    ],
)
def test_the_averages_go_by_the_length_and_the_rate_decays_for_its_share(flags, beta2, decay_share):
    recipe = job(**flags).schedule.recipe
    assert recipe.beta2 == beta2
    factors = [recipe.rate_factor(10**6, 1 - decay_share * left) for left in (1.1, 1, 0.5, 0)]
    assert factors == pytest.approx([1, 1, 0.5, 0])


def test_the_first_screen_says_why_and_a_resume_keeps_the_step(corpus, tmp_path, capsys):
    train(corpus, tmp_path, stop_after=1, memory_limit="100GB")
    screen = capsys.readouterr()
    assert "run     pretraining" in screen.out and "the batch size suits a run of" in screen.out and not screen.err
    first = settled(tmp_path)
    train(corpus, tmp_path, stop_after=2, epochs=500, tokens_per_step="auto")
    assert all(settled(tmp_path)[key] == first[key] for key in ("tokens_per_step", "lr", "warmup_steps"))


def test_continued_pretraining_is_gentle_and_keeps_the_row_length(corpus, trained_run, tmp_path):
    config = resolved(corpus, tmp_path, init_from=trained_run, max_seq_len=None).config
    assert (config.stage, config.max_seq_len, config.recipe.lr) == ("continued pretraining", 32, 3e-4)


def test_a_model_whose_rate_never_fell_is_annealed_from_that_rate_once(corpus, tmp_path, capsys):
    train(corpus, tmp_path / "stable", steps=2, schedule="constant", lr=2e-3)
    train(corpus, tmp_path / "annealed", init_from=tmp_path / "stable", steps=2)
    assert "run     annealing" in capsys.readouterr().out
    further = resolved(corpus, tmp_path / "further", init_from=tmp_path / "annealed").config
    assert (settled(tmp_path / "annealed")["lr"], further.recipe.lr) == (2e-3, 3e-4)


@pytest.mark.parametrize("epochs", [0.25, 1.5])
def test_a_fraction_of_an_epoch(corpus, tmp_path, epochs):
    train(corpus, tmp_path / "whole", tokens_per_step="100k")
    train(corpus, tmp_path / "run", epochs=epochs, tokens_per_step=512)
    assert 0 <= sum(metrics(tmp_path / "run", "tokens")) - epochs * metrics(tmp_path / "whole")[0]["tokens"] < 512
    rates = metrics(tmp_path / "run", "lr")
    assert rates[-1] < max(rates) / 2


def test_an_extended_run_warms_up_again_and_resumes_in_the_middle_of_that(corpus, tmp_path, capsys):
    options = {"lr": 0.01, "tokens_per_step": 32}
    for name, stops in (("whole", [None]), ("parts", [11, 12, None])):
        train(corpus, tmp_path / name, steps=10, **options)
        for stop in stops:
            train(corpus, tmp_path / name, steps=50, stop_after=stop or 16, **options)
        assert capsys.readouterr().out.count("warms up again over 4 steps") == 1
        assert metrics(tmp_path / name, "lr")[10:] == pytest.approx([0.0025, 0.005, 0.0075, 0.01, 0.01, 0.01])


def test_a_run_that_is_extended_before_its_rate_fell_is_the_longer_run(corpus, tmp_path):
    train(corpus, tmp_path, steps=10, stop_after=3, lr=0.01, tokens_per_step=32)
    train(corpus, tmp_path, steps=50, stop_after=5)
    assert metrics(tmp_path, "lr") == [0.01] * 5


def test_best_is_the_best_checkpoint_wherever_a_model_is_taken(corpus, tmp_path, capsys, cli):
    out = tmp_path / "run"
    unlike = write_jsonl(
        tmp_path / "valid.jsonl", ["QZ JV KW" * count for count in range(2, 7)]
    )  # it grows worse as the corpus is learnt
    train(corpus, out, steps=12, eval_every=2, valid=[unlike], lr=0.02)
    losses = {record["step"]: record["valid_loss"] for record in metrics(out) if "valid_loss" in record}
    best = min(losses, key=losses.get)
    assert f"it has the weights of step {best}," in capsys.readouterr().out.splitlines()[-1]
    assert (out / "best").resolve() == out / f"checkpoints/step-{best}"
    (out / "best").unlink()  # as in a copy that dropped the link
    assert open_model(out / "best").path == out / f"checkpoints/step-{best}"
    assert cli("eval", out / "best", "--data", unlike, "--json")["loss"] == pytest.approx(losses[best], rel=1e-5)
    assert f"step {best} had the best" in cli("report", out)
    assert f"at step {best}<" in (out / "report.html").read_text()


def test_best_before_any_evaluation_is_refused(corpus, tmp_path):
    train(corpus, tmp_path, steps=5, stop_after=1)
    with pytest.raises(InputError, match="no validation loss yet"):
        open_model(tmp_path / "best")


def test_the_report_warns_of_losses_that_do_not_compare(corpus, trained_run, tmp_path, cli):
    other = write_jsonl(tmp_path / "other.jsonl", [text.upper() for text in sentences(80, seed=5)])
    train(corpus, tmp_path / "same", steps=1)
    train(other, tmp_path / "data", steps=1, tokenizer=trained_run)
    train(other, tmp_path / "tokenizer", steps=1)
    for name, words in (("same", None), ("data", "different data"), ("tokenizer", "different tokenizers")):
        warnings = cli("report", trained_run, tmp_path / name, "--out", tmp_path / "r.html", "--json")["warnings"]
        assert (words in warnings[0] and words in (tmp_path / "r.html").read_text()) if words else not warnings


def test_only_narrow_models_get_a_larger_and_faster_embedding():
    chosen = [optimizers.muon_settings(100, width) for width in (32, 128, 256, 512, 768)]
    assert [one["embedding_rate_factor"] for one in chosen] == [4, 4, 2, 1, 1]
    assert [one["embedding_std"] for one in chosen] == [0.08, 0.08, 0.04, 0.02, 0.02]
