"""Data sets on Hugging Face and ModelScope, through their real clients."""

import json
from pathlib import Path

import pytest
from filelock import FileLock
from helpers import metrics, resolved, sentences, train
from loopback_hub import TOKEN
from modelscope_hub.config import set_default_config

from minimind_ds.config.settings import ReadSettings
from minimind_ds.data.read.corpus import Corpus
from minimind_ds.data.read.listing import Selection
from minimind_ds.errors import InputError
from minimind_ds.run_files import read_run

BOTH = pytest.mark.parametrize("scheme", ["hf", "ms"])


def lines(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


def read(name, purpose="train"):
    return [text for _, text in Corpus([name], ReadSettings(), Selection(purpose)).documents(None)]


@BOTH
def test_only_the_splits_files_are_downloaded_and_only_once(hub, scheme):
    shards = {f"data/train-0000{number}-of-00002.jsonl": lines(f"part {number}") for number in range(2)}
    hub.publish(
        "a/b", {"README.md": "# b", ".gitattributes": "", **shards, "data/test-00000-of-00001.jsonl": lines("t")}
    )
    assert read(f"{scheme}://datasets/a/b") == read(f"{scheme}://datasets/a/b/data/") == ["part 0", "part 1"]
    assert hub.downloads == list(shards)
    assert read(f"{scheme}://datasets/a/b", "test") == read(f"{scheme}://datasets/a/b/data/test-*") == ["t"]
    assert len(hub.downloads) == 3


@BOTH
def test_errors_say_what_to_do(hub, scheme, monkeypatch):
    hub.publish("a/many", {"pretrain.jsonl": lines("p"), "sft.jsonl": lines("s")})
    hub.publish(
        "a/subsets", {f"{one}/{split}.jsonl": lines(one) for one in ("en", "zh") for split in ("train", "test")}
    )
    hub.publish("a/gated", {"all.jsonl": lines("secret")})
    hub.publish("a/sizes", {"sft_512.jsonl": lines("s"), "sft_1024.jsonl": lines("l"), "more/x.jsonl": lines("x")})
    hub.gated.add("a/gated")
    token = {"hf": "HF_TOKEN", "ms": "MODELSCOPE_API_TOKEN"}[scheme]
    for name, message in {
        "a/many": r"several kinds of file: pretrain.jsonl \(0 kB\), sft.jsonl .*a/many/pretrain.jsonl",
        "a/subsets": "several kinds of file: en/train.jsonl .* zh/train.jsonl",
        "a/sizes": "sft_1024.jsonl .* sft_512.jsonl",
        "a/sizes/*x.jsonl": "has no",
        "a/many/dpo.jsonl": "has no dpo.jsonl. It has pretrain.jsonl, sft.jsonl",
        "a/missing": f"has no {scheme}://datasets/a/missing.*{token}",
        "a/many@v9/sft.jsonl": "Check the name and any revision",
        "a": "no address of a data set",
        "a/gated": f"is gated.*{token}",
    }.items():
        with pytest.raises(InputError, match=message):
            read(f"{scheme}://datasets/{name}")
    assert hub.downloads == []
    assert read(f"{scheme}://datasets/a/subsets/zh") == ["zh"]
    monkeypatch.setenv(token, TOKEN)
    set_default_config(None)
    assert read(f"{scheme}://datasets/a/gated") == ["secret"]


@BOTH
def test_a_run_keeps_its_revision_and_resumes_without_the_hub(hub, scheme, tmp_path, capsys):
    files = {"train.jsonl": lines(*sentences(60)), "dev.jsonl": lines(*sentences(7, seed=1)), "test.jsonl": lines("t")}
    commit, name, out = hub.publish("a/b", files), f"{scheme}://datasets/a/b", tmp_path / "run"
    train(name, out, steps=4, stop_after=2)
    screen = capsys.readouterr().out
    assert (
        "Its train split is taken: train.jsonl" in screen and f"left out: {name}/dev.jsonl, {name}/test.jsonl" in screen
    )
    assert "60 documents" in screen and "7 documents for validation" in screen
    assert sorted(hub.downloads) == ["dev.jsonl", "train.jsonl"]
    assert scheme == "ms" or read_run(out)["config"]["revisions"] == {name: commit}

    hub.publish("a/b", files | {"train.jsonl": lines(*sentences(30, seed=2))})
    assert resolved(name, tmp_path / "new", steps=4).data.sources[0].train.count == 30
    hub.requests.clear()
    train(name, out, steps=4)
    assert len(metrics(out)) == 4 and hub.requests == []


def test_an_earlier_revision_and_a_hub_that_is_gone(hub):
    first = hub.publish("a/b", {"all.jsonl": lines("old")})
    hub.publish("a/b", {"all.jsonl": lines("new")})
    assert (read(f"hf://datasets/a/b@{first}/all.jsonl"), read("hf://datasets/a/b")) == (["old"], ["new"])
    hub.shutdown()
    hub.server_close()
    assert read("hf://datasets/a/b") == ["new"]
    with pytest.raises(InputError, match=r"did not supply hf://datasets/a/c.*HF_ENDPOINT"):
        read("hf://datasets/a/c")


@pytest.mark.parametrize("most_listed", [0, 1000])
def test_a_list_of_files_that_may_be_cut_short_is_not_trusted(hub, most_listed):
    hub.most_listed = most_listed
    hub.publish("a/b", {f"other/{number}.jsonl": "" for number in range(1000)} | {"last.jsonl": lines("last")})
    assert read("hf://datasets/a/b/last.jsonl") == ["last"]


def test_what_a_stopped_download_left_is_removed_and_a_mirror_is_not_passed_by(hub, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.delenv("HF_HUB_DISABLE_XET")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    hub.publish("a/b", {"all.jsonl": lines("text")})
    blobs = Path(constants.HF_HUB_CACHE, "datasets--a--b/blobs")
    blobs.mkdir(parents=True)
    for etag in ("stopped", "running"):
        (blobs / f"{etag}.1234abcd.incomplete").touch()
    with FileLock(Path(constants.HF_HUB_CACHE, ".locks/datasets--a--b/running.lock")):
        assert read("hf://datasets/a/b") == ["text"]
    assert [part.name for part in blobs.glob("*.incomplete")] == ["running.1234abcd.incomplete"]
    assert constants.HF_HUB_DISABLE_XET
