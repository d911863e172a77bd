import json
import re
from pathlib import Path

import pytest
from helpers import metrics, on_ranks, same_weights, sentences, train, write_jsonl

from minimind_ds.checks.check_worker import first_step_errors
from minimind_ds.errors import InputError

MIX = {"data_weights": [3, 1], "steps": 4, "tokens_per_step": 512, "max_seq_len": 64}


@pytest.fixture(scope="module")
def unbroken(corpus, chats, tmp_path_factory):
    out = tmp_path_factory.mktemp("mixture") / "run"
    train([corpus, chats], out, **MIX)
    return out


def two_steps(data, out):
    options = {"deepspeed_config": "zero3.json", "batching": "bucketed", "micro_batch_size": 1}
    train(data, Path(out), **MIX, **options, stop_after=2, save_every=1)
    assert first_step_errors(Path(out)).gradient < 1e-5


def test_text_and_conversations_give_the_same_update_on_any_layout_and_resume(corpus, chats, unbroken, tmp_path):
    on_ranks(2, two_steps, [corpus, chats], tmp_path / "ranks")
    train([corpus, chats], tmp_path / "ranks", **MIX)
    for key in ("loss", "grad_norm", "tokens"):
        assert metrics(tmp_path / "ranks", key) == pytest.approx(metrics(unbroken, key), rel=1e-4)
    train([corpus, chats], tmp_path / "parts", **MIX, stop_after=2)
    train([corpus, chats], tmp_path / "parts", **MIX | {"data_weights": [0.75, 0.25]})
    assert same_weights(tmp_path / "parts", unbroken)


def test_each_source_has_its_own_held_out_loss(corpus, chats, unbroken, cli):
    last = metrics(unbroken)[-1]
    own = last[f"valid_loss/{corpus}"], last[f"valid_loss/{chats}"]
    assert own[0] != own[1] and last["valid_loss"] == pytest.approx(0.75 * own[0] + 0.25 * own[1])
    cli("report", unbroken)
    assert f"Validation loss of {chats}" in (unbroken / "report.html").read_text()
    assert json.loads((unbroken / "model/config.json").read_text())["minimind_ds"]["kind"] == "chat"


def test_an_epoch_is_all_the_sources_targets_and_the_run_says_how_often_each_is_seen(corpus, tmp_path, capsys):
    small = write_jsonl(tmp_path / "small.jsonl", sentences(6, seed=1))
    train([corpus, small], tmp_path / "run", data_weights=[1, 1], tokens_per_step=1024, valid=[small])
    screen = capsys.readouterr()
    lines = re.findall(r"50%, seen ([\d.]+) times; \d+ documents, ([\d,]+) target", screen.out)
    (large_passes, large), (small_passes, few) = [(float(a), int(b.replace(",", ""))) for a, b in lines]
    assert 0 <= sum(metrics(tmp_path / "run", "tokens")) - (large + few) < 1024
    assert [large_passes * large, small_passes * few] == pytest.approx([(large + few) / 2] * 2, rel=0.01)
    assert "small.jsonl is seen" in screen.err and "all of --valid is in the training data" in screen.err


def test_a_source_is_cached_by_itself(corpus, chats, unbroken, tmp_path, capsys):
    other = write_jsonl(tmp_path / "other.jsonl", sentences(50, seed=2))
    train([corpus, other], tmp_path / "run", **MIX, init_from=unbroken, stop_after=1)
    assert re.findall("tokenising (.*)", capsys.readouterr().out) == [str(other)]


def test_what_is_refused(corpus, chats, unbroken, tmp_path, cli):
    with pytest.raises(InputError, match=r"data_weights was \[0.75, 0.25\] and is now \[0.5, 0.5\]"):
        train([corpus, chats], unbroken, **MIX | {"data_weights": [1, 1], "steps": 9})
    with pytest.raises(InputError, match=r"step-\d+: it began with --data-weights\. Restore"):
        train(corpus, unbroken, **MIX | {"data_weights": [], "steps": 9})
    with pytest.raises(InputError, match="hold the same data"):
        train([corpus, corpus], tmp_path / "a", **MIX)
    with pytest.raises(InputError, match="--data-weights"):
        train([corpus, chats], tmp_path / "b")
    for weights, message in (([1], "2 entries and --data-weights 1"), ([1, 0], "greater than 0")):
        with pytest.raises(InputError, match=message):
            cli("train", "--data", corpus, chats, "--out", tmp_path / "c", "--data-weights", *weights)
