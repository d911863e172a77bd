"""Users' text and keys go nowhere unasked, and no file runs that was not named."""

import os
import shutil
import stat
import tempfile
from pathlib import Path

import pytest
from helpers import CLI, environment, flags, run, sentences, train, write_jsonl

from minimind_ds.errors import InputError, RunError, first_line
from minimind_ds.terminal import masked

RECORD = "zq7patient"
KEY = "sk-FAKE-1"


@pytest.fixture
def public():
    """A folder that anybody can read, which pytest's own are not; with the usual umask."""
    earlier = os.umask(0o022)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)
    os.umask(earlier)


def readers_of(*paths):
    """The permission bits beyond the owner's, of all that is in them."""
    found = [one for path in paths for one in (path, *path.rglob("*")) if not one.is_symlink()]
    return {stat.S_IMODE(one.stat().st_mode) & 0o044 for one in found}


def files_with(text, folder):
    return {
        path.name.partition(".")[0]
        for path in folder.rglob("*")
        if path.is_file() and text.encode() in path.read_bytes()
    }


@pytest.mark.parametrize(
    ("name", "mode", "readers"),
    [("in/data/a.jsonl", 0o600, 0), ("in/data/a.jsonl", 0o640, 0o040), ("in", 0o700, 0), ("in", 0o711, 0o044)],
)
def test_outputs_are_no_wider_than_their_inputs(stage_files, public, cli, name, mode, readers):
    (public / "in/data").mkdir(parents=True)
    chats = [{"question": text, "answer": "row"} for text in sentences(9, longest=4)]
    data, base = write_jsonl(public / "in/data/a.jsonl", chats), public / "base"
    shutil.copytree(stage_files / "chat/model", base)
    base.chmod(0o755)
    (public / name).chmod(mode)
    outs = {name: public / name for name in ("run", "cache", "clean", "store", "replies.jsonl", "model", "a.html")}
    options = {"init_from": base, "model": None, "steps": 1, "max_seq_len": 64, "cache_dir": outs["cache"]}
    cli("train", *flags(data.parent, outs["run"], **options, report_to="tensorboard"))
    cli("clean", data, "--out", outs["clean"])
    cli("prepare", data.with_name("*.jsonl"), "--tokenizer", base, "--out", outs["store"])
    cli("generate", base, "--data", data, "--max-new-tokens", 1, "--out", outs["replies.jsonl"])
    cli("export", outs["run"], "--out", outs["model"])  # weights can repeat what they have learnt
    cli("report", outs["run"], "--out", outs["a.html"])
    assert readers_of(*outs.pop("cache").iterdir()) == {0}
    assert readers_of(*outs.values()) == {readers}
    assert os.umask(0o022) == 0o022


def test_data_that_is_made_private_later_takes_its_run_and_store_along(public):
    data, options = write_jsonl(public / "a.jsonl", sentences(30)), {"steps": 2, "cache_dir": public / "cache"}
    train(data, public / "run", stop_after=1, **options)
    data.chmod(0o600)
    with pytest.raises(InputError, match="seed was"):
        train(data, public / "run", seed=77, **options)
    assert readers_of(public / "run") == {0o044}  # a call that is refused changes nothing
    train(data, public / "run", **options)
    assert readers_of(public / "run", *public.glob("cache/stores/[!.]*")) == {0}


@pytest.mark.parametrize("asked", [False, True])
def test_users_text_is_logged_only_on_request(stage_files, tmp_path, cli, asked):
    records = [{"question": f"{RECORD} {number}", "answer": RECORD} for number in range(9)]
    options = {"init_from": stage_files / "chat", "model": None, "steps": 1, "max_seq_len": 96, "log_samples": asked}
    cli(
        "train",
        *flags(write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "run", **options, report_to="tensorboard"),
    )
    assert files_with(RECORD, tmp_path / "run") == ({"events", "report"} if asked else set())


def test_a_key_in_a_rewards_exception_is_masked_everywhere(stage_files, tmp_path, cli, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", KEY)
    (tmp_path / "own.py").write_text(
        "import os\ndef judge(**others):\n    raise RuntimeError('401: wrong key ' + os.environ['JUDGE_API_KEY'])\n"
    )
    options = {
        "init_from": stage_files / "chat",
        "model": None,
        "max_new_tokens": 2,
        "reward": f"{tmp_path}/own.py:judge",
    }
    with pytest.raises(RunError, match=r"wrong key \*\*\* in"):
        cli("train", *flags(stage_files / "prompts.jsonl", tmp_path / "run", **options, max_seq_len=64))
    assert files_with("wrong key", tmp_path / "run") == {"run", "report"}
    assert files_with(KEY, tmp_path / "run") == set()


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        (repr(f"Bearer {KEY}\nx".encode()), r"b'Bearer ***\nx'"),
        ("no postgres://app:hunter2@db/x", "no postgres://***@db/x"),
        ("key sk-" + "a1" * 12 + " is wrong", "key *** is wrong"),
        ("none of the tokens is false", "none of the tokens is false"),
    ],
)
def test_what_is_masked(monkeypatch, message, shown):
    for name, value in {"OPENAI_API_KEY": f"{KEY}\nx", "HF_TOKEN": "none", "TOKENIZERS_PARALLELISM": "tokens"}.items():
        monkeypatch.setenv(name, value)
    assert masked(message) == str(InputError(message)) == shown
    assert KEY[:5] not in first_line(ValueError("x" * 195 + KEY))  # it is masked before it is shortened


def test_stray_modules_in_the_current_folder_are_not_run(stage_files, tmp_path):
    for name in ("asyncio", "random", "sympy", "signal"):
        (tmp_path / f"{name}.py").write_text("open('RAN', 'w')")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/neighbour.py").write_text("ONE = 1.0")
    (tmp_path / "mine/own.py").write_text(
        "from neighbour import ONE\nfrom minimind_ds.rewards import answer\n"
        "def one(completions, **others):\n    return [ONE * answer([r'\\boxed{2x}'], answer=['x+x'])[0]]\n"
    )
    words = ["eval", stage_files / "chat", "--data", stage_files / "prompts.jsonl", "--max-new-tokens", 1]
    output = run([*CLI, *words, "--reward", "mine/own.py:one"], env=environment(), cwd=tmp_path).stdout
    assert "1.000" in output
    assert not (tmp_path / "RAN").exists()


def test_the_cache_is_its_owners_alone_since_a_source_may_become_private_later(corpus, tmp_path, cli):
    (tmp_path / "cache/stores").mkdir(parents=True, mode=0o755)  # as an earlier release left it
    cli("prepare", corpus, "--vocab-size", 400, "--cache-dir", tmp_path / "cache")
    assert {path.stat().st_mode & 0o077 for path in (tmp_path / "cache").rglob("*")} == {0}
