"""Which weights a finished run ships."""

import random
import shutil

import pytest
import torch
from helpers import final_weights, metrics, train, write_jsonl
from safetensors.torch import load_file

from minimind_ds.config.settings import CacheSettings
from minimind_ds.data.sample.stored import stored_examples
from minimind_ds.data.store.cache import Cache
from minimind_ds.evaluation.validation import RightAnswers, mean_sums, steps_over
from minimind_ds.generation.loaded_model import LoadedModel
from minimind_ds.objectives.objective import Watch
from minimind_ds.run_files import read_run
from minimind_ds.runtime.cluster import Cluster
from minimind_ds.train.guards.verdict import PartScores, _why_better


def test_a_run_that_learns_noise_by_heart_ships_its_early_weights_if_it_has_them(trained_run, tmp_path, cli):
    chance = random.Random(0)
    chats = [{"question": f"{number}", "answer": "".join(chance.choices("qzjvkw", k=20))} for number in range(40)]
    data, valid = write_jsonl(tmp_path / "a.jsonl", chats[:20]), write_jsonl(tmp_path / "b.jsonl", chats[20:])
    out, options = (
        tmp_path / "run",
        {"init_from": trained_run, "model": None, "max_seq_len": 128, "tokens_per_step": 512},
    )
    train(data, out, valid=valid, epochs=60, **options)

    run, losses = read_run(out), {one["step"]: one["valid_loss"] for one in metrics(out) if "valid_loss" in one}
    assert len(losses) > 8 and losses[run["step"]] > min(losses.values()) + 0.3
    assert run["model_step"] == min(losses, key=losses.get)
    assert cli("eval", out, "--data", valid, "--json")["loss"] == pytest.approx(min(losses.values()), rel=1e-4)
    assert run["end"]["loss"] == pytest.approx(min(losses.values()))
    last = load_file(out / f"checkpoints/step-{run['step']}/model.safetensors")  # kept, to train on from
    assert not any(torch.equal(last[name], tensor) for name, tensor in final_weights(out).items())

    shutil.rmtree(out / f"checkpoints/step-{run['model_step']}")
    train(data, out, valid=valid, epochs=61, divergence_guard=False, **options)
    assert read_run(out)["model_step"] == read_run(out)["step"]


def scores(losses, right=()):
    return PartScores([{"loss": loss} for loss in losses], list(right))


LOW, HIGH = [1.0, 1.2, 0.9] * 5, [2.0, 2.1, 1.7] * 5


@pytest.mark.parametrize(
    ("earlier", "last", "reply_tokens", "reason"),
    [
        (scores(LOW), scores(HIGH), None, "loss was better"),
        (scores(LOW), scores([loss + 0.03 for loss in LOW]), None, None),  # sure, but too small to matter
        (scores([1.0, 3.0, 1.0]), scores([4.0, 1.0, 2.0]), None, None),  # large, but within the noise
        (scores([1.0]), scores([9.0]), None, None),
        (scores(LOW, [1] * 6 + [0] * 9), scores(HIGH, [1] * 9 + [0] * 6), 8, None),  # too sure, yet more often right
        (scores(LOW, [1] * 3 + [0] * 12), scores(HIGH, [1] * 2 + [0] * 13), 8, None),
        (scores(LOW, [1] * 14 + [0]), scores(HIGH, [1] * 3 + [0] * 12), 8, "answers were 93% right, against 20%"),
        (scores(LOW, [0] * 15), scores(HIGH, [0] * 15), 8, "loss was better"),
        (scores(LOW, [1] + [0] * 14), scores(HIGH, [1] + [0] * 14), 8, "loss was better"),  # both know one greeting
        (scores(LOW, [0] * 15), scores(HIGH, [1] + [0] * 14), 200, "loss was better"),  # one stock reply in free text
    ],
)
def test_earlier_weights_must_be_better_beyond_the_noise(earlier, last, reply_tokens, reason):
    found = _why_better(earlier, last, Watch(), False, reply_tokens)
    assert reason in found if reason else found is None


def test_weights_that_are_worse_than_the_start_stay_only_for_more_right_answers():
    one, two = [1] + [0] * 14, [1, 1] + [0] * 13
    assert _why_better(scores(LOW), scores([loss + 0.03 for loss in LOW]), Watch(), True, None)
    assert _why_better(scores(LOW, two), scores(HIGH, one), Watch(), True, 8)
    assert not _why_better(scores(LOW, one), scores(HIGH, two), Watch(), True, 8)


def test_right_answers_are_those_that_greedy_decoding_writes(tool_files, tmp_path):
    """The model is known to answer a tool's result with "It is" and that result."""
    loaded = LoadedModel(str(tool_files / "run"))
    store = Cache(CacheSettings()).store_for([str(tool_files / "chats.jsonl")], loaded.tokenizer)
    steps = steps_over(stored_examples(store, 128))
    right = [mean_sums(loaded.model, RightAnswers(), [step], Cluster(), 4, "fp32")["accuracy"] for step in steps]
    assert right == [1, 1, 0] * 16
