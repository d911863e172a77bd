"""Training on a table of labels: its noise, its average of weights, and the verdict."""

import json
import math

import pytest
import torch
from helpers import final_weights, metrics, on_ranks, resolved, status, train, write_jsonl
from safetensors.torch import load_file
from tickets import CUES, TEMPLATES, tickets

from minimind_ds import TrainSettings, run_training
from minimind_ds.errors import RunError
from minimind_ds.generation.choosing import LabelSearch
from minimind_ds.train.guards import verdict


def test_noise_leaves_the_update_the_same_on_any_split_and_after_a_stop(tmp_path):
    data, options = (
        tickets(tmp_path / "a.csv", 24),
        TEMPLATES | {"steps": 6, "tokens_per_step": 512, "divergence_guard": False},
    )
    train(data, tmp_path / "whole", **options)
    train(data, tmp_path / "split", **options, micro_batch_size=1, batching="bucketed", stop_after=3)
    train(data, tmp_path / "split", **options, micro_batch_size=3, batching="packed")
    assert metrics(tmp_path / "split", "loss") == pytest.approx(metrics(tmp_path / "whole", "loss"), abs=1e-4)
    torch.testing.assert_close(final_weights(tmp_path / "split"), final_weights(tmp_path / "whole"), atol=1e-3, rtol=0)


def test_many_passes_end_on_the_average_of_their_weights_also_after_a_stop(tmp_path):
    data = tickets(tmp_path / "a.csv", 24)
    options = TEMPLATES | {
        "tokens_per_step": 4096,
        "schedule": "constant",
        "warmup_steps": 0,
        "divergence_guard": False,
    }
    each_step = []
    for step in range(1, 11):  # a longer run has the same weights at these steps, and has not yet averaged them
        train(data, tmp_path / "longer", **options, epochs=11, stop_after=step)
        each_step.append(load_file(tmp_path / f"longer/checkpoints/step-{step}/model.safetensors"))
    average = {name: sum(n * one[name] for n, one in enumerate(each_step, 1)) / 55 for name in each_step[0]}
    train(data, tmp_path / "run", **options, epochs=10, stop_after=4)
    on_ranks(2, finish_at_stage_3, tmp_path / "run")
    torch.testing.assert_close(final_weights(tmp_path / "run"), average, atol=1e-4, rtol=0)
    assert not resolved(data, tmp_path / "short", **options, epochs=3).config.recipe.average_weights


def finish_at_stage_3(run):
    run_training(TrainSettings(out=run, deepspeed_config="zero3.json"))


def test_only_rows_with_labels_validate_the_labels(tmp_path, corpus, chats):
    options = {"steps": 1, "lr": 1e-9, "max_seq_len": 256, "task": "labels"}
    rows = [{"question": f"{number} {CUES[one]}", "answer": one} for number in range(10) for one in CUES]
    data = write_jsonl(tmp_path / "a.jsonl", [row | {"question": f"hi {row['question']}"} for row in rows])
    for valid, judged in (
        (write_jsonl(tmp_path / "v.jsonl", rows), "validation"),
        (corpus, "training"),
        (chats, "training"),
    ):
        with pytest.raises(RunError, match=f"of 30 {judged} rows"):
            train(data, tmp_path / valid.stem, valid=valid, **options)


def scripted_search(monkeypatch, gives_the_rare_label):
    """In place of what a model happens to learn. The function is told whether a row has the rare label."""

    def best(search, prompts):
        common, rare = table[0].table.tokens
        for place, prompt in prompts.items():
            is_rare = "stolen" in table[0].store.tokenizer.decode(prompt)
            yield place, rare if gives_the_rare_label(is_rare, place) else common, math.log(0.999)

    table, score = [], verdict.label_score
    monkeypatch.setattr(verdict, "label_score", lambda evaluator, rows: table.append(rows) or score(evaluator, rows))
    monkeypatch.setattr(LabelSearch, "best", best)


@pytest.fixture
def frauds(tmp_path):
    rows = [f"card {n} stolen,fraud" if n % 30 == 7 else f"card {n} paid,fine" for n in range(1200)]
    (tmp_path / "frauds.csv").write_text("\n".join(["message,category", *rows]))
    return tmp_path / "frauds.csv"


def test_a_model_that_never_gives_the_rare_label_fails(frauds, tmp_path, monkeypatch):
    scripted_search(monkeypatch, lambda is_rare, place: False)
    with pytest.raises(RunError, match=r"nothing usable: it labels 92\.4% of 105 validation.*accuracy is 50\.0%"):
        train(frauds, tmp_path / "run", **TEMPLATES, steps=2)
    assert status(tmp_path / "run") == "failed" and not (tmp_path / "run/model").exists()
    assert train(frauds, tmp_path / "run", **TEMPLATES, steps=2, divergence_guard=False).status == "finished"


def test_a_model_that_finds_the_rare_label_passes_despite_false_alarms(frauds, tmp_path, monkeypatch, cli):
    """It is right less often than one that always gives the common label. Its confidence says how often."""
    scripted_search(monkeypatch, lambda is_rare, place: is_rare or place % 5 == 0)
    assert train(frauds, tmp_path / "run", **TEMPLATES, steps=2).status == "finished"
    new = write_jsonl(tmp_path / "new.jsonl", [{"message": "card paid"}])
    cli("generate", tmp_path / "run", "--data", new, "--out", tmp_path / "out.jsonl")
    assert json.loads((tmp_path / "out.jsonl").read_text())["confidence"] == pytest.approx(0.81, abs=0.03)


def test_a_runs_settings_do_not_make_labels_of_other_data(tmp_path):
    train(tickets(tmp_path / "a.csv", 24), tmp_path / "run", **TEMPLATES, steps=4, stop_after=1)
    (tmp_path / "b.csv").write_text("message,category\n" + "".join(f"hi {n},It is {n} now.\n" for n in range(24)))
    assert resolved(tmp_path / "b.csv", tmp_path / "other", settings=tmp_path / "run").config.task == "chat"
