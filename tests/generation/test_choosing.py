"""A model of labels: it always gives one, with its confidence."""

import json
import math
import random

import pytest
import torch
from helpers import final_weights, metrics, on_ranks, resolved, status, train, write_jsonl
from safetensors.torch import load_file

from minimind_ds import TrainSettings, run_training
from minimind_ds.data.read.documents import Conversation
from minimind_ds.errors import InputError, RunError
from minimind_ds.generation.choosing import Chooser
from minimind_ds.generation.episode import Request
from minimind_ds.generation.loaded_model import LoadedModel
from minimind_ds.model.attention import DocumentBounds

CUES = {"parcel_late": "where is my box", "parcel_lost": "nothing ever came", "退款": "我 要 还 钱"}
TEMPLATES = {"prompt_template": "{message}", "reply_template": "{category}", "max_seq_len": 128}


def tickets(path, count, seed=0):
    chance = random.Random(seed)
    labels = [list(CUES)[number % 4 % 3] for number in range(count)]
    fillers = (" ".join(chance.choices(["hi", "please", "now", "thanks"], k=2)) for _ in labels)
    path.write_text("message,category\n" + "".join(f"{next(fillers)} {CUES[one]},{one}\n" for one in labels))
    return path


def ask(chooser, *texts):
    requests = [Request(Conversation([{"role": "user", "content": text}])) for text in texts]
    return [episode for _, episode in sorted(chooser.episodes(requests))]


def test_the_search_finds_the_likeliest_label_of_all(stage_files):
    loaded = LoadedModel(str(stage_files / "chat"))
    labels = ["the", "the model", "the model reads", "the row", "a row", "a row of", "词", "x + 1", "x"]
    chooser = Chooser(loaded, labels)
    spellings = {label: chooser._tokens_of(label) for label in labels}

    def chance(prompt, tokens):
        inputs = torch.tensor([[*prompt, *tokens]])
        states = loaded.model(inputs, DocumentBounds(torch.arange(inputs.shape[1])[None]))
        chances = loaded.model.lm_head(states[0, len(prompt) - 1 :]).softmax(-1).detach()
        rivals = [{one[n] for one in spellings.values() if one[:n] == tokens[:n]} for n in range(len(tokens))]
        return math.prod(float(chances[n, token] / chances[n, list(rivals[n])].sum()) for n, token in enumerate(tokens))

    for episode in ask(chooser, "the", "what comes next in a row of tokens", "模型 学习", "def return"):
        chances = {label: chance(episode.prompt, tokens) for label, tokens in spellings.items()}
        assert sum(chances.values()) == pytest.approx(1)
        assert episode.messages[0]["content"] == max(chances, key=chances.get)
        assert episode.confidence == pytest.approx(max(chances.values()), rel=1e-3)


def test_from_a_table_to_predictions_with_no_flag_about_the_recipe(tmp_path, cli, capsys):
    train(tickets(tmp_path / "a.csv", 24), tmp_path / "run", **TEMPLATES)
    assert "3 labels" in capsys.readouterr().out
    test = tickets(tmp_path / "test.csv", 8, seed=1)
    test.write_text(test.read_text() + "HI NOTHING EVER CAME,parcel_lost\nwhere is my box,退款\n")
    figures = cli("eval", tmp_path / "run", "--data", test, "--reward", "answer", "--json")
    assert (figures["reward"], figures["majority_label"], figures["majority_share"]) == (0.9, "parcel_late", 0.4)
    assert figures["confusions"] == [{"expected": "退款", "reply": "parcel_late", "prompts": 1}]

    (tmp_path / "new.csv").write_text("message\n☃ something else altogether\n")
    cli("generate", tmp_path / "run", "--data", tmp_path / "new.csv", "--out", tmp_path / "out.csv")
    header, row = (line.split(",") for line in (tmp_path / "out.csv").read_text(encoding="utf-8-sig").splitlines())
    assert header == ["message", "reply", "confidence"] and row[1] in CUES and 1 / 3 <= float(row[2]) <= 1
    assert cli("generate", tmp_path / "run", "--prompt", "hi nothing ever came") == "parcel_lost\n"
    sampled = [
        "generate",
        tmp_path / "run",
        "--data",
        tmp_path / "new.csv",
        "--out",
        tmp_path / "a.jsonl",
        "--samples",
        2,
    ]
    with pytest.raises(InputError, match="leave the sampling flags out, or pass --no-choices"):
        cli(*sampled)
    cli(*sampled, "--no-choices")
    assert "confidence" not in (tmp_path / "a.jsonl").read_text()


def test_any_model_chooses_among_a_files_lines(stage_files, tmp_path, cli):
    (tmp_path / "labels.txt").write_bytes("是\r\n\r\n 否 \r\n是\r\n".encode("utf-8-sig"))
    data, out = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "the"}]), tmp_path / "out.jsonl"
    cli("generate", stage_files / "chat", "--data", data, "--choices", tmp_path / "labels.txt", "--out", out)
    line = json.loads(out.read_text())
    assert line["messages"][1]["content"] in ("是", "否") and line["confidence"] >= 0.5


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
    assert not resolved(data, tmp_path / "short", **options, epochs=3).config.recipe.averages_weights


def finish_at_stage_3(run):
    run_training(TrainSettings(out=run, deepspeed_config="zero3.json"))


def test_only_rows_with_labels_validate_the_labels(tmp_path, corpus, chats):
    options = {"steps": 1, "lr": 1e-9, "max_seq_len": 256}
    rows = [{"question": f"{number} {CUES[one]}", "answer": one} for number in range(10) for one in CUES]
    data = write_jsonl(tmp_path / "a.jsonl", [row | {"question": f"hi {row['question']}"} for row in rows])
    for valid, judged in (
        (write_jsonl(tmp_path / "v.jsonl", rows), "validation"),
        (corpus, "training"),
        (chats, "training"),
    ):
        with pytest.raises(RunError, match=f"of 30 {judged} rows"):
            train(data, tmp_path / valid.stem, valid=valid, **options)


def test_a_run_that_learnt_no_label_fails(tmp_path):
    data, options = tickets(tmp_path / "a.csv", 24), TEMPLATES | {"steps": 2, "lr": 1e-9}
    with pytest.raises(RunError, match=r"nothing usable: it labels 0\.0% of 24 training rows.*would get 50\.0%"):
        train(data, tmp_path / "run", **options)
    assert status(tmp_path / "run") == "failed" and not (tmp_path / "run/model").exists()
    assert train(data, tmp_path / "run", **options, divergence_guard=False).status == "finished"
