"""Damaged run folders and full disks."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from helpers import SCRIPT, flags, metrics, on_ranks, run, saved_steps, train
from safetensors.torch import load_file, save_file

from minimind_ds import files
from minimind_ds.errors import InputError, RunError
from minimind_ds.runtime.cluster import join
from minimind_ds.runtime.signals import StopRequest


@pytest.fixture
def copied(trained_run, tmp_path):
    return shutil.copytree(trained_run, tmp_path / "run")


@pytest.mark.parametrize("folder", ["checkpoints/step-60", "model"])
def test_zeroed_weights_are_neither_exported_evaluated_nor_started_from(copied, corpus, cli, tmp_path, folder):
    with (copied / folder / "model.safetensors").open("r+b") as file:
        file.seek(-5000, os.SEEK_END)
        file.write(bytes(1000))
    for words in (
        ("export", copied / folder, "--out", tmp_path / "a.gguf"),
        ("eval", copied / folder, "--data", corpus),
        ("train", "--init-from", copied / folder, "--data", corpus, "--out", tmp_path / "next"),
    ):
        with pytest.raises(InputError, match=r"model\.safetensors is damaged"):
            cli(*words)


@pytest.mark.parametrize("accident", [lambda path: path.write_text(""), lambda path: path.unlink()])
def test_without_its_run_json_a_run_goes_on(copied, corpus, cli, accident):
    accident(copied / "run.json")
    assert cli("generate", copied, "--max-new-tokens", 2)
    assert train(corpus, copied, steps=61).step == 61
    assert json.loads((copied / "run.json").read_text())["status"] == "finished"


def test_foreign_lines_in_the_logs_are_passed_over(copied, corpus, cli):
    for name in ("metrics.jsonl", "events.jsonl"):
        lines = (copied / name).read_text().splitlines()
        foreign = ['{"step": "x"}', '{"step": 3}', "[1]", "note to self"]
        (copied / name).write_text("\n".join([*foreign, *lines, *foreign]))
    assert "wrote" in cli("report", copied)
    train(corpus, copied, steps=61)
    assert metrics(copied, "step") == list(range(1, 62))


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.safetensors"])
def test_a_checkpoint_that_lacks_a_tensor_is_an_error(copied, corpus, name):
    folder = copied / "checkpoints/step-60"
    tensors = load_file(folder / name)
    save_file({key: tensor for key, tensor in tensors.items() if "layers.1.mlp.up" not in key}, folder / name)
    body = json.loads((folder / "state.json").read_text())
    del body["checksum"]
    body["files"][name] = files.file_digest(folder / name)
    files.write_json(folder / "state.json", body | {"checksum": files.json_digest(body)})
    with pytest.raises(RunError, match=r"lacks model\.layers\.1\.mlp\.up_proj"):
        train(corpus, copied, steps=61)


def test_a_model_too_large_for_the_machine_is_refused_by_arithmetic(corpus, tmp_path):
    shape = {"hidden_size": 81920, "num_hidden_layers": 80, "num_attention_heads": 64, "intermediate_size": 28672}
    files.write_json(tmp_path / "config.json", shape | {"vocab_size": 128256})
    with pytest.raises(InputError, match="of host memory"):
        train(corpus, tmp_path / "run", model=tmp_path)


def gather_often():
    with join(StopRequest()) as cluster:
        for number in range(50):
            assert cluster.gather(number) == [number, number]
        assert cluster.store.num_keys() < 40


def test_rendezvous_keys_do_not_pile_up():
    on_ranks(2, gather_often)


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill(disk, leaving=0):
    room = os.statvfs(disk)
    (disk / "ballast").write_bytes(bytes(room.f_bavail * room.f_frsize - leaving))


def test_a_full_disk_warns_and_keeps_the_last_checkpoint(corpus, small_disk):
    out = small_disk / "run"
    train(corpus, out, steps=6, stop_after=2)
    fill(small_disk, leaving=100_000)
    result = run([sys.executable, SCRIPT, *flags(corpus, out, steps=6, save_every=2)], check=False)
    assert result.returncode == 1
    assert "Training goes on" in result.stdout
    assert "The checkpoint of step 2 is intact" in result.stdout
    assert "Traceback" not in result.stdout
    (small_disk / "ballast").unlink()
    assert train(corpus, out, steps=6).status == "finished"
    assert metrics(out, "step") == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("checkpoints", [1, 3])
def test_at_a_resume_on_a_full_disk_old_checkpoints_make_room(corpus, small_disk, checkpoints):
    out = small_disk / "run"
    train(corpus, out, steps=6, stop_after=checkpoints, save_every=1)
    fill(small_disk)
    command = [sys.executable, SCRIPT, *flags(corpus, out, steps=6, stop_after=4, report_to=["tensorboard"])]
    result = run(command, check=False)
    assert "Traceback" not in result.stdout
    if checkpoints == 3:
        assert (result.returncode, saved_steps(out)[-1]) == (0, 4)
    else:
        assert (result.returncode, saved_steps(out)) == (1, [1])
        assert f"cannot write {out}" in result.stdout
        assert "No space left" in result.stdout


def test_a_full_disk_is_named_by_prepare_and_export(trained_run, corpus, small_disk, cli):
    fill(small_disk, leaving=12_288)
    with pytest.raises(InputError, match=f"cannot write {small_disk}/store: No space.*another --out"):
        cli("prepare", corpus, "--out", small_disk / "store")
    for name in ("a.gguf", "a.pth", "hf"):
        with pytest.raises(InputError, match=f"cannot write {small_disk}/{name}: .*(No space|full)"):
            cli("export", trained_run, "--out", small_disk / name)
    assert [path.name for path in small_disk.iterdir() if path.stat().st_size] == ["ballast"]
