"""Pretraining's fragments, and the passes and the noise that little text gets."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ds_json, metrics, on_ranks, resolved, same_weights, sentences, status, train, write_jsonl
from hypothesis import given
from hypothesis import strategies as st

from minimind_ds import TrainSettings, run_training
from minimind_ds.checks.check_worker import first_step_errors
from minimind_ds.data.sample.bpe_dropout import BpeDropout
from minimind_ds.data.sample.fragments import scattered
from minimind_ds.data.sample.packing import LENGTH, cut, each_piece, pack
from minimind_ds.errors import InputError, RunError
from minimind_ds.model.dropout import Dropout, multipliers
from minimind_ds.recipe import repeats
from minimind_ds.recipe.sizing import Epoch
from minimind_ds.run_files import read_run

# Some 13 passes in 100 steps, so that it has fragments, dropout and split tokens.
NOISY = {"max_seq_len": 256, "tokens_per_step": 512, "steps": 100}


@pytest.fixture(scope="module")
def long_texts(tmp_path_factory):
    texts = [" ".join(sentences(10, seed)) for seed in range(10)]
    return write_jsonl(tmp_path_factory.mktemp("long") / "texts.jsonl", texts)


def targets_in(pieces):
    return sorted(
        (one.example, place) for one in each_piece(pieces) for place in range(one.start, one.start + one.length)
    )


@given(lengths=st.lists(st.integers(1, 90), min_size=1, max_size=40), span=st.sampled_from([4, 8, 16]))
def test_fragments_hold_every_target_once_and_keep_within_their_spans(lengths, span):
    pieces = cut(np.arange(len(lengths)), np.array(lengths), 32)
    rows = pack(pieces, pieces[:, LENGTH], 32, 0)
    fragments = scattered(rows, span, 1)
    assert targets_in(fragments.pieces) == targets_in(pieces)
    assert len(fragments) == len(rows)
    for row in range(len(fragments)):
        ends = np.cumsum(fragments[row][:, LENGTH])
        assert ends[-1] <= 32
        assert ((ends - fragments[row][:, LENGTH]) // span == (ends - 1) // span).all()


@given(seed=st.integers(0, 1000))
def test_split_tokens_spell_the_same_text(tokenizer, byte_level_tokenizer, seed):
    text = " ".join(sentences(4, seed))
    for one in (tokenizer, byte_level_tokenizer):
        tokens = one.encode(text)
        assert one.decode(BpeDropout(one, 0.5).split(tokens, random.Random(seed))) == text
        assert len(BpeDropout(one, 1.0).split(tokens, random.Random(seed))) > len(tokens)


def test_a_chinese_character_is_split_into_its_bytes(tokenizer):
    character = next(spelling for spelling in tokenizer.vocabulary if len(spelling) == 1 and "一" <= spelling <= "鿿")
    parts = BpeDropout(tokenizer, 1.0).split([tokenizer.vocabulary[character]], random.Random(0))
    assert len(parts) == 3 and tokenizer.decode(parts) == character


def test_dropout_keeps_the_mean_and_its_masks_are_unrelated():
    keys = torch.randint(1 << 31, (4, 500), generator=torch.Generator().manual_seed(0))
    dropouts = [Dropout(0.25, keys, multipliers(layer, 64, keys.device)) for layer in range(2)]
    kept = torch.cat([one.applied(torch.ones(4, 500, 64), place) for one in dropouts for place in range(2)], -1)
    assert float(kept.mean()) == pytest.approx(1, abs=0.01)
    assert float((kept == 0).float().mean()) == pytest.approx(0.25, abs=0.01)
    assert (kept.flatten(0, 1).T.corrcoef() - torch.eye(256)).abs().max() < 0.15


@pytest.mark.parametrize(
    ("tokens", "parameters", "device", "passes"),
    [
        (50_000, 10**6, "cpu", 25),
        (2_000_000, 10**6, "cpu", 5),
        (10_000_000, 10**6, "cuda", 1),
        (300_000, 26 * 10**6, "cpu", 5),  # the limit on added work
        (300_000, 26 * 10**6, "cuda", 25),
        (8_000_000, 26 * 10**6, "cpu", 1),
    ],
)
def test_the_passes_go_by_the_tokens_a_parameter(tokens, parameters, device, passes):
    length, reasons = repeats.length_for(Epoch(tokens // 512, tokens, 512), 1.0, parameters, 6 * parameters, device)
    assert length == (passes, "epochs")
    assert any("--epochs 25" in reason for reason in reasons) == (parameters > 10**6 and passes < 25)


def test_one_pass_gets_no_remedy_and_stated_values_stay(corpus, tmp_path):
    once = resolved(corpus, tmp_path, epochs=1).config.recipe
    assert (once.weight_decay, once.dropout, once.bpe_dropout) == (0.1, 0, 0)
    automatic = resolved(corpus, tmp_path).config.recipe
    assert automatic.length > 10 and automatic.weight_decay > 0.1 and automatic.dropout == 0.1
    assert resolved(corpus, tmp_path, epochs="auto", dropout="auto", weight_decay="auto").config.recipe == automatic
    stated = resolved(corpus, tmp_path, dropout=0, weight_decay=0.2).config.recipe
    assert (stated.length, stated.dropout, stated.weight_decay) == (automatic.length, 0, 0.2)


def test_plan_agrees_with_train_and_auto_resumes(corpus, tmp_path, cli):
    words = ["--data", corpus, "--model", "tiny", "--epochs", "auto", "--dropout", "auto", "--weight-decay", "auto"]
    plan = cli("plan", *words, "--json")
    screen = cli("train", *words, "--out", tmp_path, "--no-compile", "--stop-after", 1)
    assert all(reason in screen for reason in plan["reasons"]) and "passes: roughly" in screen
    assert plan["steps"] == pytest.approx(int(screen.split("steps of about ")[1].split()[0]), rel=0.05)
    assert "changed since" not in cli("train", *words, "--out", tmp_path, "--stop-after", 2)


def train_noisily(texts, out, **changes):
    train(texts, Path(out), **NOISY | changes)


def on_two_ranks(texts, out):
    layout = {"deepspeed_config": "zero3.json", "batching": "bucketed", "gradient_checkpointing": True}
    train_noisily(texts, out, stop_after=3, **layout)


def test_noise_and_fragments_are_the_same_on_any_layout_and_after_a_resume(long_texts, tmp_path):
    train_noisily(long_texts, tmp_path / "whole")
    recipe = json.loads((tmp_path / "whole/run.json").read_text())["settings"]
    assert recipe["fragment_length"] == 128 and recipe["dropout"] and recipe["bpe_dropout"]
    contexts = metrics(tmp_path / "whole", "context")
    assert max(contexts[:70]) < 65 < max(contexts[-10:])

    train_noisily(long_texts, tmp_path / "parts", stop_after=1)
    errors = first_step_errors(tmp_path / "parts")
    assert max(errors.gradient, errors.norm, errors.loss) < 1e-5
    for stop in (60, None):
        train_noisily(long_texts, tmp_path / "parts", stop_after=stop)
    assert same_weights(tmp_path / "parts", tmp_path / "whole")

    on_ranks(2, on_two_ranks, long_texts, tmp_path / "ranks")
    train_noisily(long_texts, tmp_path / "plain", stop_after=1, dropout=0)
    wanted = metrics(tmp_path / "whole", "grad_norm")[:3]
    assert metrics(tmp_path / "ranks", "grad_norm") == pytest.approx(wanted, rel=1e-4)
    assert metrics(tmp_path / "plain", "grad_norm")[0] != pytest.approx(wanted[0], rel=1e-4)


def test_a_run_that_is_cut_short_still_ends_on_whole_rows(long_texts, tmp_path):
    train_noisily(long_texts, tmp_path, steps=1000, stop_after=10)
    train_noisily(long_texts, tmp_path, steps=30)
    assert max(metrics(tmp_path, "context")[:20]) < 65 < max(metrics(tmp_path, "context")[-6:])


def test_a_new_length_gets_its_own_remedies_and_auto_beats_the_json_also_on_a_resume(corpus, tmp_path):
    file = ds_json(tmp_path / "ds.json", optimizer={"type": "AdamW", "params": {"weight_decay": 0.01}})
    flags = {"deepspeed_config": file, "weight_decay": "auto", "tokens_per_step": 512}
    train(corpus, tmp_path / "run", epochs=1, stop_after=1, **flags)
    assert resolved(corpus, tmp_path / "run", epochs="auto", **flags).config.recipe.weight_decay == 0.1
    longer, fresh = (resolved(corpus, tmp_path / out, epochs=25, **flags).config.recipe for out in ("run", "new"))
    for name in ("weight_decay", "dropout", "bpe_dropout", "early_tokens"):
        assert getattr(longer, name) == getattr(fresh, name) > 0
    assert resolved(corpus, tmp_path / "run", epochs=25, dropout=0).config.recipe.bpe_dropout == 0


def test_dropout_is_refused_where_two_models_must_agree(stage_files, tmp_path):
    with pytest.raises(InputError, match="--dropout is for text and conversations"):
        resolved(
            stage_files / "pairs.jsonl",
            tmp_path,
            init_from=stage_files / "chat",
            model=None,
            dropout=0.1,
            max_seq_len=96,
        )


def test_a_length_stays_automatic_when_a_run_starts_again_without_a_checkpoint(corpus, tmp_path):
    train(corpus, tmp_path, stop_after=1, max_seq_len=128)
    shutil.rmtree(tmp_path / "checkpoints")
    run_training(TrainSettings(out=tmp_path, stop_after=1))
    assert read_run(tmp_path)["config"]["has_automatic_length"]
    run_training(TrainSettings(out=tmp_path, steps=3))
    assert not read_run(tmp_path)["config"]["has_automatic_length"]


def test_a_run_that_does_not_beat_the_tokens_frequencies_fails(corpus, tmp_path):
    idle = {"lr": 1e-9, "max_seq_len": 128, "tokens_per_step": 16384}
    with pytest.raises(RunError, match=r"learnt nothing usable: its training loss is .* by its frequency alone"):
        train(corpus, tmp_path, **idle)
    assert status(tmp_path) == "failed"
    train(corpus, tmp_path, steps=metrics(tmp_path, "step")[-1] + 1, **idle)  # a stated length may be a smoke test
    assert status(tmp_path) == "finished"


def test_each_choice_of_the_recipe_is_a_flag(long_texts, chats, tmp_path):
    def recipe(data=long_texts, **flags):
        return resolved(data, tmp_path / "run", **{"max_seq_len": 512, "epochs": 25} | flags).config.recipe

    usual = recipe()
    assert usual.bpe_dropout and not usual.average_weights
    assert recipe(bpe_dropout="auto", fragment_length="auto") == usual
    off = recipe(bpe_dropout=0, fragment_length=0)
    assert (off.bpe_dropout, off.fragment_length, off.early_tokens, off.dropout) == (0, 0, 0, usual.dropout)
    on = recipe(optimizer="adamw", epochs=1, bpe_dropout=0.3, fragment_length=64, average_weights=True)
    assert (on.bpe_dropout, on.fragment_length, on.average_weights) == (0.3, 64, True) and on.early_tokens
    with pytest.raises(InputError, match=r"--fragment-length 100 must .* divide --max-seq-len 512"):
        recipe(fragment_length=100)
    spec = resolved(chats, tmp_path / "run", max_seq_len=256, word_dropout=0.1)
    assert spec.config.recipe.word_dropout == 0 and "--word-dropout has no effect" in spec.job.warnings[-1]


@pytest.mark.parametrize("change", [{"average_weights": True}, {"fragment_length": 16}])
def test_a_resume_cannot_change_what_shapes_its_state_or_its_rows(corpus, tmp_path, change):
    train(corpus, tmp_path, steps=4, stop_after=1)
    with pytest.raises(InputError, match=f"{next(iter(change))} was"):
        train(corpus, tmp_path, steps=4, **change)
