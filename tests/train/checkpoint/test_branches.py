"""Checkpoints that are kept for good, and runs that branch from them."""

import shutil

import pytest
from helpers import built_once, metrics, same_weights, saved_steps, train
from stages import stage_flags

from minimind_ds.errors import InputError
from minimind_ds.files import file_digest


@pytest.fixture(scope="module")
def trunk(corpus, tmp_path_factory):
    def build(folder):
        train(corpus, folder / "run", steps=20, schedule="constant", save_every=1, keep_every=4, stop_after=9)
        train(corpus, folder / "run", keep_every=7)

    return built_once(tmp_path_factory, "trunk", build) / "run"


def digests(folder):
    return {path: file_digest(path) for path in folder.rglob("*") if path.is_file()}


def test_kept_checkpoints_outlive_pruning_and_a_new_interval(trunk):
    assert {4, 8, 14, 20} <= set(saved_steps(trunk)) and not {7, 9, 12} & set(saved_steps(trunk))


def test_a_branch_that_changes_nothing_is_the_trunk_and_leaves_it_alone(trunk, corpus, tmp_path):
    before = digests(trunk)
    train(corpus, tmp_path, lr=1.0, stop_after=1)
    shutil.rmtree(tmp_path / "checkpoints")  # as if another run had been killed there before it saved
    for stop in (6, None, None):
        train(corpus, tmp_path, branch_from=trunk / "checkpoints/step-4", stop_after=stop)
    assert metrics(tmp_path, "loss") == metrics(trunk, "loss")
    assert same_weights(tmp_path, trunk)
    assert digests(trunk) == before
    with pytest.raises(InputError, match="did not branch from"):
        train(corpus, tmp_path, branch_from=trunk / "checkpoints/step-8")


def test_a_cool_down_falls_from_the_trunks_rate(trunk, cli, tmp_path):
    changes = ["--steps", 12, "--schedule", "wsd", "--stop-after", 8]  # so it stops before a step of its own
    cli("train", "--branch-from", trunk / "checkpoints/step-8", *changes, "--out", tmp_path)
    cli("train", "--out", tmp_path)
    rate = metrics(trunk, "lr")[8]
    assert metrics(tmp_path, "lr")[8:] == pytest.approx([rate, rate * 3 / 4, rate / 2, rate / 4])


@pytest.mark.parametrize(
    ("step", "change", "message"),
    [(8, {"seed": 9}, "seed was"), (8, {"steps": 6}, "at or past the length"), (9, {}, "step-14, .*step-8, step-4")],
)
def test_a_refused_branch_leaves_nothing(trunk, corpus, tmp_path, step, change, message):
    with pytest.raises(InputError, match=message):
        train(corpus, tmp_path / "branch", branch_from=trunk / f"checkpoints/step-{step}", **change)
    assert not (tmp_path / "branch").exists()


def test_a_branch_of_dpo_with_lora_outlives_its_trunk(stage_files, tmp_path):
    options = stage_flags("dpo with lora", stage_files) | {"steps": 4, "keep_every": 2, "divergence_guard": False}
    train(out=tmp_path / "trunk", **options)
    train(out=tmp_path / "branch", branch_from=tmp_path / "trunk/checkpoints/step-2", stop_after=3, **options)
    moved = (tmp_path / "trunk").rename(tmp_path / "moved")
    train(out=tmp_path / "branch", branch_from=tmp_path / "trunk/checkpoints/step-2", **options)
    assert same_weights(tmp_path / "branch", moved)
