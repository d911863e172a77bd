"""The guards on the default recipe, from both sides: no healthy run is stopped, and no ruined one passes."""

import contextlib
import runpy

import pytest
from helpers import ROOT, built_once, metrics, status, train, write_jsonl

from minimind_ds.data.read.demo_text import write_demo_text
from minimind_ds.errors import BadWeights, RunError
from minimind_ds.model.folder import open_model
from minimind_ds.run_files import read_lines, read_run


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Real text and sums; `pre` is trained on both, and `chat` is that model fine-tuned."""
    return built_once(tmp_path_factory, "calibration", write_files)


def write_files(folder):
    write_jsonl(folder / "few.jsonl", [{"question": f"What is {a} + 40?"} for a in range(16)])
    runpy.run_path(str(ROOT / "examples/sums.py"))["write_sums"](folder)
    lines = write_demo_text(folder).read_text().splitlines(keepends=True)
    (folder / "text.jsonl").write_text("".join(lines[:1500]))
    (folder / "more.jsonl").write_text("".join(lines[1500:2100]))
    (folder / "distinct.py").write_text(
        "def tokens(completion_ids, **others):\n    return [len(set(ids)) / 10 for ids in completion_ids]\n"
    )
    (folder / "form.py").write_text(
        "import re\n\n\ndef whole(completions, **others):\n"
        "    return [float(bool(re.search(r'(The sum is|答案是) \\d', str(reply)))) for reply in completions]\n",
        encoding="utf-8",
    )
    data = [folder / "text.jsonl", folder / "chats.jsonl"]
    sizes = {"max_seq_len": 64, "tokens_per_step": 1024}
    train(data, folder / "pre", data_weights=[3, 1], steps=200, **sizes)
    train(data[1], folder / "chat", init_from=folder / "pre", steps=60, **sizes)


def options_for(stage, files):
    grpo = {"data": files / "prompts.jsonl", "max_new_tokens": 12, "group_size": 4, "tokens_per_step": 256, "steps": 25}
    grpo["valid"] = files / "few.jsonl"
    return {"init_from": files / "chat", "max_seq_len": 64, "steps": 40} | {
        "pretraining": {"data": files / "more.jsonl", "init_from": None, "tokens_per_step": 256},
        "text": {"data": files / "more.jsonl", "init_from": files / "pre", "tokens_per_step": 512, "steps": 60},
        "chat": {"data": files / "chats.jsonl", "init_from": files / "pre", "tokens_per_step": 256},
        "lora": {"data": files / "chats.jsonl", "init_from": files / "pre", "tokens_per_step": 256, "lora_rank": 4},
        "distillation": {"data": files / "more.jsonl", "teacher": files / "pre", "tokens_per_step": 256},
        "dpo": {"data": files / "pairs.jsonl", "steps": None},
        "plain dpo": {"data": files / "pairs.jsonl", "dpo_sft_weight": 0},
        "grpo": grpo | {"reward": f"{files / 'form.py'}:whole"},
        "exploring grpo": grpo | {"reward": f"{files / 'distinct.py'}:tokens", "temperature": 1.5, "lr": 3e-3},
    }[stage]


def events(out):
    return [event["message"] for event in read_lines(out / "events.jsonl")]


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize(
    "stage", ["pretraining", "text", "chat", "lora", "distillation", "dpo", "grpo", "exploring grpo"]
)
def test_a_healthy_run_raises_no_alarm(files, tmp_path, stage, seed):
    train(out=tmp_path, **options_for(stage, files), seed=seed)
    run = read_run(tmp_path)
    assert (run["status"], run["worse"], run["model_step"]) == ("finished", False, run["step"])
    assert not [message for message in events(tmp_path) if "rolling back" in message]
    assert ("start" in run) == (stage != "pretraining")
    if stage in ("dpo", "grpo"):  # the defaults must learn, too
        assert run["end"]["loss"] < run["start"]["loss"] - 0.01
    assert metrics(tmp_path, "step") == list(range(1, run["step"] + 1))


@pytest.mark.parametrize(
    ("stage", "rate"),
    [
        ("text", 1),
        ("chat", 1),
        ("lora", 3),
        ("distillation", 1),
        ("dpo", 3),
        ("plain dpo", 1),
        ("plain dpo", 0.1),
        ("grpo", 0.3),
    ],
)
def test_a_ruined_run_fails(files, tmp_path, cli, stage, rate):
    with pytest.raises(RunError, match="lower --lr"):
        train(out=tmp_path, **options_for(stage, files), lr=rate)
    assert status(tmp_path) == "failed"
    assert not (tmp_path / "model").exists()
    assert "Failed. the run" in cli("report", tmp_path)


@pytest.mark.parametrize("stage", ["chat", "lora"])
def test_the_defaults_teach_a_new_reply(files, tmp_path, cli, stage):
    chats = [{"question": f"Name {number}.", "answer": "Return the file."} for number in range(400)]
    train(out=tmp_path / "run", **options_for(stage, files) | {"data": write_jsonl(tmp_path / "new.jsonl", chats)})
    words = ["--chat", "--prompt", "Name 777.", "--temperature", 0]
    assert cli("generate", tmp_path / "run", *words).strip() == "Return the file."


def test_a_run_that_gained_nothing_says_so(files, tmp_path, capsys, cli):
    train(out=tmp_path, **options_for("chat", files), lr=1e-7)
    assert "the run gained nothing beyond the noise" in capsys.readouterr().err
    assert "More to gain" in cli("report", tmp_path)


def test_a_run_that_is_only_worse_fails_unless_that_is_accepted_and_its_best_is_the_start(files, tmp_path, capsys, cli):
    """Text alone makes the chat model forget its sums."""
    options = options_for("text", files) | {"init_from": files / "chat", "valid": files / "valid-chats.jsonl"}
    with pytest.raises(RunError, match=r"the model got worse.*--no-divergence-guard"):
        train(out=tmp_path, **options, lr=3e-3)
    assert not (tmp_path / "model").exists()
    train(out=tmp_path, **options, divergence_guard=False)
    assert "the model got worse: the validation loss went from" in capsys.readouterr().err
    run = read_run(tmp_path)
    assert (run["status"], run["worse"], run["best_step"]) == ("finished", True, 0)
    best = cli("eval", tmp_path / "best", "--data", files / "valid-chats.jsonl", "--json")
    assert best["loss"] == pytest.approx(run["start"]["loss"], rel=1e-5)
    assert "The model got worse" in cli("report", tmp_path)
    assert "made its model worse" in open_model(tmp_path).caveat


@pytest.mark.parametrize(("stage", "rate"), [("text", 0.3), ("plain dpo", 0.01), ("plain dpo", 2e-3)])
def test_a_run_on_the_edge_of_ruin_fails_or_ships_weights_that_are_no_worse(files, tmp_path, stage, rate):
    """It depends on the seed whether it fails, ships earlier weights, or recovers in its last steps."""
    with contextlib.suppress(BadWeights):
        train(out=tmp_path, **options_for(stage, files), lr=rate)
    run = read_run(tmp_path)
    if run["status"] == "failed":
        assert not run["sound_weights"] and not (tmp_path / "model").exists()
    else:
        figure = "chosen_loss" if "dpo" in stage else "loss"
        shipped = metrics(tmp_path)[run["model_step"] - 1][f"valid_{figure}"]
        assert run["end"][figure] == pytest.approx(shipped, rel=1e-4) and shipped < run["start"][figure] + 0.1
