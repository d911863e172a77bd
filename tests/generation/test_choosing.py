"""A model of labels: it always gives one, with its confidence."""

import json
import math

import numpy as np
import openpyxl
import pytest
import torch
from helpers import train, write_jsonl
from tickets import CUES, TEMPLATES, tickets

from minimind_ds.config.settings import ReadSettings
from minimind_ds.data.read.corpus import Corpus
from minimind_ds.data.read.documents import Conversation
from minimind_ds.errors import InputError
from minimind_ds.generation.calibration import Calibration
from minimind_ds.generation.choosing import ConstrainedDecoder
from minimind_ds.generation.episode import Request
from minimind_ds.generation.loaded_model import LoadedModel
from minimind_ds.model.attention import DocumentBounds


def ask(decoder, *texts):
    requests = [Request(Conversation([{"role": "user", "content": text}])) for text in texts]
    return [episode for _, episode in sorted(decoder.episodes(requests))]


def test_the_search_finds_the_likeliest_label_of_all(stage_files):
    loaded = LoadedModel(str(stage_files / "chat"))
    labels = ["the", "the model", "the model reads", "the row", "a row", "a row of", "词", "x + 1", "x"]
    decoder = ConstrainedDecoder(loaded, labels)
    spellings = {label: decoder._tokens_of(label) for label in labels}

    def chance(prompt, tokens):
        inputs = torch.tensor([[*prompt, *tokens]])
        states = loaded.model(inputs, DocumentBounds(torch.arange(inputs.shape[1])[None]))
        chances = loaded.model.lm_head(states[0, len(prompt) - 1 :]).softmax(-1).detach()
        rivals = [{one[n] for one in spellings.values() if one[:n] == tokens[:n]} for n in range(len(tokens))]
        return math.prod(float(chances[n, token] / chances[n, list(rivals[n])].sum()) for n, token in enumerate(tokens))

    for episode in ask(decoder, "the", "what comes next in a row of tokens", "模型 学习", "def return"):
        chances = {label: chance(episode.prompt, tokens) for label, tokens in spellings.items()}
        assert sum(chances.values()) == pytest.approx(1)
        assert episode.messages[0]["content"] == max(chances, key=chances.get)
        assert episode.certainty == {"raw_score": pytest.approx(max(chances.values()), rel=1e-3)}


def test_from_a_table_to_predictions_with_no_flag_about_the_recipe(tmp_path, cli, capsys):
    train(tickets(tmp_path / "a.csv", 24), tmp_path / "run", **TEMPLATES)
    assert "3 labels" in capsys.readouterr().out
    test = tickets(tmp_path / "test.csv", 8, seed=1)
    test.write_text(test.read_text() + "hi nothing ever came,PARCEL_LOST\nwhere is my box,退款\n")
    figures = cli("eval", tmp_path / "run", "--data", test, "--reward", "answer", "--json")
    assert (figures["reward"], figures["majority_label"], figures["majority_share"]) == (0.9, "parcel_late", 0.4)
    assert figures["recalls"] == {"parcel_late": 1, "parcel_lost": 1, "退款": pytest.approx(2 / 3)}
    assert figures["balanced_accuracy"] == pytest.approx(8 / 9)
    assert figures["confusions"] == [{"expected": "退款", "reply": "parcel_late", "prompts": 1}]

    (tmp_path / "new.csv").write_text("message\n☃ something else altogether\n")
    cli("generate", tmp_path / "run", "--data", tmp_path / "new.csv", "--out", tmp_path / "out.csv")
    header, row = (line.split(",") for line in (tmp_path / "out.csv").read_text(encoding="utf-8-sig").splitlines())
    assert header == ["message", "reply", "raw_score"] and row[1] in CUES and 1 / 3 <= float(row[2]) <= 1
    partly = write_jsonl(tmp_path / "partly.jsonl", [{"message": "hi", "category": "退款"}, {"message": "now"}])
    assert cli("generate", tmp_path / "run", "--data", partly, "--out", tmp_path / "partly.csv", "--json")["lines"] == 2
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
    assert "raw_score" not in (tmp_path / "a.jsonl").read_text()


def test_any_model_chooses_among_a_files_lines(stage_files, tmp_path, cli):
    (tmp_path / "labels.txt").write_bytes("是\r\n\r\n 否 \r\n是\r\n".encode("utf-8-sig"))
    data, out = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "the"}]), tmp_path / "out.jsonl"
    cli("generate", stage_files / "chat", "--data", data, "--choices", tmp_path / "labels.txt", "--out", out)
    line = json.loads(out.read_text())
    assert line["messages"][1]["content"] in ("是", "否") and line["raw_score"] >= 0.5


def test_a_prompt_reaches_the_model_as_it_is_written(stage_files):
    loaded = LoadedModel(str(stage_files / "chat"))
    [episode] = ask(ConstrainedDecoder(loaded, ["a", "b"]), "the row DO NOT CONTACT")
    assert "the row DO NOT CONTACT" in loaded.tokenizer.decode(episode.prompt)


@pytest.mark.parametrize(
    ("labels", "reference"),
    [
        (["1.10", "1.100"], "1.1"),
        (["01", "001"], "1"),
        (["Yes, partly", "Yes, mostly"], "yes"),
        (["$10", "£10"], "€10"),
    ],
)
def test_a_chosen_label_is_right_only_if_it_equals_the_reference(stage_files, tmp_path, cli, labels, reference):
    (tmp_path / "labels.txt").write_text("\n".join(labels))
    for answers, reward in (([reference], 0), (labels, 0.5)):
        data = write_jsonl(tmp_path / "a.jsonl", [{"question": "the", "answer": answer} for answer in answers])
        flags = ["--data", data, "--choices", tmp_path / "labels.txt", "--reward", "answer", "--json"]
        assert cli("eval", stage_files / "chat", *flags)["reward"] == reward


@pytest.mark.parametrize("seed", range(3))
def test_calibration_finds_how_often_an_overconfident_model_is_right(seed):
    chance = np.random.default_rng(seed)
    true = chance.uniform(0.4, 0.99, 2000)
    scores = 1 / (1 + np.exp(-3 * np.log(true / (1 - true)) - 2))
    calibration = Calibration.fit(scores.tolist(), (chance.random(2000) < true).tolist())
    assert list(map(calibration.confidence, scores)) == pytest.approx(true, abs=0.06)


def test_calibration_is_never_certain_and_never_turns_the_order_round():
    assert 0.95 < Calibration.fit([1.0] * 50, [True] * 50).confidence(1.0) < 0.99
    backwards = Calibration.fit([0.9, 0.6] * 25, [False, True] * 25)
    assert 0.45 < backwards.confidence(0.6) < backwards.confidence(0.9) < 0.55


def test_a_table_of_replies_shows_and_keeps_nothing_that_was_hidden(stage_files, tmp_path, cli):
    workbook, out = openpyxl.Workbook(), tmp_path / "out/replies.csv"
    for row in (["prompt", None, "salary", None, "id"], ["the", None, 7777, None, 1], ["a secret", "x", 7777, "y", 2]):
        workbook.active.append(row)
    workbook.active.column_dimensions["C"].hidden = True
    workbook.save(tmp_path / "in.xlsx")
    (tmp_path / "labels.txt").write_text("a\nb\n")
    out.parent.mkdir()
    cli(
        "generate",
        stage_files / "chat",
        "--data",
        tmp_path / "in.xlsx",
        "--choices",
        tmp_path / "labels.txt",
        "--out",
        out,
    )
    assert "7777" not in out.read_text()
    rows = [line.split(",")[:4] for line in out.read_text(encoding="utf-8-sig").splitlines()]
    assert rows == [["prompt", "", "", "id"], ["the", "", "", "1"], ["a secret", "x", "y", "2"]]
    corpus = Corpus([str(tmp_path / "in.xlsx")], ReadSettings(), as_prompts=True)
    assert len(list(corpus.documents(None))) == 2 and "the column 'salary' is hidden" in corpus.tally.warnings()[0]
    out.unlink()
    assert not [path for path in out.parent.iterdir() if "secret" in path.read_text()]
