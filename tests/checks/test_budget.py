import gzip
import shlex

import pytest

from minimind_ds import TrainSettings
from minimind_ds.checks import estimates
from minimind_ds.cli.parsing import parse
from minimind_ds.errors import InputError


def plan(cli, *words, card="3090"):
    return cli("plan", "--card", card, *words, "--json")


def test_more_hours_buy_a_larger_model_and_each_run_fits_its_time(cli):
    models = []
    for hours in (0.2, 3, 12, 100):
        made = plan(cli, "--hours", hours)
        assert 0.95 < (made["estimated_seconds"] + estimates.START_UP_SECONDS) / (hours * 3600) <= 1
        best = made["recommendation"]
        assert best["tokens_per_parameter"] == best["tokens"] / made["parameters"]
        models.append(best["model"])
    assert models == ["26m", "26m", "64m", "104m"]


def test_little_data_shortens_the_run_and_tokenising_takes_its_time(cli):
    by_count = plan(cli, "--hours", 100, "--tokens", "100M")
    assert by_count["recommendation"]["model"] == "26m" and 3.9 < by_count["recommendation"]["epochs"] <= 4
    assert any("too little" in note for note in by_count["notes"])
    by_size = plan(cli, "--hours", 1, "--data-size", "3.3GB")
    best = by_size["recommendation"]
    assert best["data_tokens"] == pytest.approx(1e9)
    assert 0.9 < (by_size["estimated_seconds"] + best["tokenising_seconds"]) / 3600 < 1


def test_files_are_sized_and_not_tokenised_and_the_command_is_one_that_train_takes(cli, corpus, tmp_path):
    packed = tmp_path / "my $(corpus).jsonl.gz"
    packed.write_bytes(gzip.compress(corpus.read_bytes()))
    flags = ["--data", packed, "--cache-dir", tmp_path / "cache", "--no-split-markers", "--model", "demo"]
    best = plan(cli, "--hours", 1, *flags)["recommendation"]
    assert best["data_tokens"] == round(corpus.stat().st_size / estimates.BYTES_A_TOKEN)
    assert not (tmp_path / "cache").exists()
    settings = parse(TrainSettings, "train", shlex.split(best["command"])[2:])
    assert (settings.data, settings.tokens, settings.model) == ([str(packed)], best["tokens"], "demo")
    assert not settings.split_markers
    assert "deepspeed --num_gpus 4" in cli("plan", "--card", "h100", "--hours", 1, "--ranks", 4)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--hours 1", "needs --card"),
        ("--hours 1 --card 3090 --steps 5", "chooses the run's length"),
        ("--hours 1 --card 3090 --data-size 1000GB", "no time to train"),
        ("--hours 1 --card 3090 --precision fp32", "none for the 3090 in fp32"),
        ("--data-size 1GB", "goes with --hours"),
    ],
)
def test_what_cannot_be_planned(cli, words, message):
    with pytest.raises(InputError, match=message):
        cli("plan", *words.split())
