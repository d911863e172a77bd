"""Replay holds a fine-tune on a few narrow records to what its model said of other things."""

import json
import shutil

import pytest
import torch
from helpers import ROOT, metrics, resolved, train, write_jsonl

from minimind_ds.checks.check_worker import first_step_errors
from minimind_ds.data.sample.collate import batch_of
from minimind_ds.data.sample.packing import each_piece
from minimind_ds.data.sample.sampler import Position
from minimind_ds.generation.loaded_model import LoadedModel
from minimind_ds.model.attention import DocumentBounds
from minimind_ds.objectives.replay import Replay
from minimind_ds.runs.few_records import is_narrow
from minimind_ds.runtime.cluster import Cluster

ABOUT_ITSELF = [
    {"question": f"{greeting} {question}", "answer": "I am a model, and I read the tokens of a row."}
    for greeting in ("Hi.", "Hello.", "你好。", "Good day.")
    for question in ("Who are you?", "What are you?", "Who made you?", "你是谁？")
]
FACTS = [json.loads(line) for line in (ROOT / "benchmarks/facts.jsonl").read_text().splitlines()]
FLAGS = {"model": None, "max_seq_len": 192}


@pytest.fixture
def published(stage_files, tmp_path):
    """A chat model with no record of its training."""
    folder = shutil.copytree(stage_files / "chat/model", tmp_path / "published")
    (folder / "checksums.json").unlink()
    config = json.loads((folder / "config.json").read_text())
    del config["minimind_ds"]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_records_are_narrow_if_they_keep_to_one_matter():
    assert is_narrow([" ".join(record.values()) for record in ABOUT_ITSELF])
    assert is_narrow([f"Write {day} March {1900 + 7 * day} as one number." for day in range(30)])
    assert not is_narrow([f"You are a pirate. {one['question']} Ahoy! {one['answer']}." for one in FACTS])


def test_only_narrow_records_for_a_published_model_get_it_by_default(published, stage_files, tmp_path):
    narrow, varied = write_jsonl(tmp_path / "a.jsonl", ABOUT_ITSELF), write_jsonl(tmp_path / "b.jsonl", FACTS)

    def replays(data, base, out="new", **flags):
        return isinstance(resolved(data, tmp_path / out, init_from=base, **FLAGS, **flags).job.method.objective, Replay)

    assert replays(narrow, published) and replays(narrow, published, lora_rank=2)
    assert not replays(narrow, published, replay_weight=0)
    assert not replays(varied, published) and replays(varied, published, replay_weight=1)
    assert not replays(narrow, stage_files / "chat")
    train(narrow, tmp_path / "begun", init_from=published, steps=2, stop_after=1, **FLAGS)
    assert replays(narrow, published, out="begun")
    train(varied, tmp_path / "plain", init_from=published, steps=1, divergence_guard=False, **FLAGS)
    assert not replays(narrow, published, settings=tmp_path / "plain")


@pytest.mark.parametrize("adapters", [{}, {"lora_rank": 4}])
def test_it_keeps_other_predictions_and_still_learns_the_records(published, tmp_path, adapters):
    data, first = write_jsonl(tmp_path / "a.jsonl", ABOUT_ITSELF), LoadedModel(str(published))
    prompts = [first.chat.prompt_ids([{"role": "user", "content": one["question"]}]) for one in FACTS]

    def first_tokens(loaded):
        states = [loaded.model(torch.tensor([one]), DocumentBounds(torch.arange(len(one))[None])) for one in prompts]
        return loaded.model.lm_head(torch.stack([one[0, -1] for one in states])).log_softmax(-1).detach()

    drift, before = {}, first_tokens(first)
    for name, flags in {"replay": {}, "plain": {"replay_weight": 0}}.items():
        options = (
            FLAGS | adapters | flags | {"steps": 30, "lr": 1e-2, "tokens_per_step": 384, "divergence_guard": False}
        )
        train(data, tmp_path / name, init_from=published, **options)
        drift[name] = (before.exp() * (before - first_tokens(LoadedModel(str(tmp_path / name))))).sum(-1).mean()
    assert drift["replay"] < drift["plain"] / 2
    replay, plain = (metrics(tmp_path / name, "loss") for name in drift)
    assert replay[0] == pytest.approx(plain[0], rel=1e-5)
    assert replay[0] - replay[-1] > 0.5 * (plain[0] - plain[-1]) > 0


def test_the_loss_is_the_plain_formula(published, stage_files, tmp_path):
    spec = resolved(write_jsonl(tmp_path / "a.jsonl", ABOUT_ITSELF), tmp_path, init_from=published, **FLAGS)
    objective, model = spec.begin_objective(Cluster()), LoadedModel(str(stage_files / "teacher")).model
    planned = spec.sampler.step(Position(), 2)
    step = objective.prepare(planned, lambda: model)
    rows = [[one for piece in each_piece(row) for one in step.readable.read(piece)] for row in step.rows]
    got = objective.total_loss(objective.sums(model, batch_of(rows, len(rows), step.examples.max_seq_len, step.style)))

    def at_targets(one_model, segment):
        inputs = torch.from_numpy(segment.inputs)[None]
        states = one_model(inputs, DocumentBounds(torch.arange(inputs.shape[1])[None]))[0, segment.targets >= 0]
        return one_model.lm_head(states).log_softmax(-1)

    records = [planned.readable.read(piece)[0] for piece in each_piece(planned.pieces)]
    wanted = -sum(
        at_targets(model, one).gather(1, torch.from_numpy(one.targets[one.targets >= 0])[:, None]).sum()
        for one in records
    )
    for one in objective._everyday[:4]:
        then, now = at_targets(objective.frozen.model, one), at_targets(model, one)
        wanted += 1.5 * len(records) / 4 * (then.exp() * (then - now)).sum()
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=0)


def test_it_says_when_rows_are_too_short_for_its_conversations(published, tmp_path, capsys):
    data = write_jsonl(tmp_path / "a.jsonl", ABOUT_ITSELF)
    train(data, tmp_path / "run", init_from=published, steps=2, stop_after=1, model=None, max_seq_len=72)
    assert "".join(capsys.readouterr()).count("replay leaves out what does not fit a row") == 1


def test_dropout_stays_on_and_the_gradient_is_that_of_one_example_at_a_time(published, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", ABOUT_ITSELF)
    for name, dropout in (("with", 0.3), ("without", 0)):
        train(data, tmp_path / name, init_from=published, dropout=dropout, steps=2, stop_after=1, **FLAGS)
    assert metrics(tmp_path / "with", "loss") != pytest.approx(metrics(tmp_path / "without", "loss"), rel=1e-4)
    assert first_step_errors(tmp_path / "with").gradient < 1e-5
