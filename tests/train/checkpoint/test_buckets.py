"""Runs, models and data in a real S3 server on loopback."""

import json
import os
import shutil
import signal
import stat
import uuid
from pathlib import Path

import pytest
from helpers import CLI, environment, flags, metrics, same_weights, started, train, wait_for

from benchmarks import loopback_s3
from minimind_ds.buckets import client
from minimind_ds.buckets.address import Address
from minimind_ds.buckets.claim import LAPSE_VARIABLE
from minimind_ds.errors import InputError, RunError
from minimind_ds.train.checkpoint.uploader import step_of

pytestmark = pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS, which .ci/run installs")
ENDLESS = {"steps": 100_000, "warmup_steps": 0, "save_every": 5}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with loopback_s3.serving(tmp_path_factory.mktemp("s3")) as server:
        yield server


class Place:
    """An empty folder in the bucket, and a machine whose disk can be wiped."""

    def __init__(self, server, disk):
        self.server, self.disk = server, disk
        self.address = f"s3://{loopback_s3.BUCKET}/{uuid.uuid4().hex}"
        self.run = f"{self.address}/run"

    def wipe(self):
        shutil.rmtree(self.disk, ignore_errors=True)

    def names(self):
        return set(client.list_files(Address.of(self.run)))

    def saved_steps(self):
        return sorted(step_of(name) for name in self.names() if name.endswith("/state.json"))

    def download(self, folder):
        self.server.files.get(self.run, str(folder), recursive=True)
        return folder

    def training(self, data, disk=None):
        command = [*CLI, "train", *flags(data, self.run, **ENDLESS)]
        return started(command, environment(XDG_CACHE_HOME=disk or self.disk))


@pytest.fixture
def place(server, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "disk"))
    monkeypatch.setenv(LAPSE_VARIABLE, "1.5")
    client.file_system.cache_clear()
    return Place(server, tmp_path / "disk")


def test_a_bare_machine_goes_on_exactly_and_trains_no_tokenizer(place, corpus, tmp_path, capsys):
    options = {"steps": 12, "save_every": 1, "eval_every": 4}
    train(corpus, tmp_path / "whole", **options)
    assert train(corpus, place.run, stop_after=7, **options).out == place.run
    place.wipe()
    capsys.readouterr()
    assert train(corpus, place.run, **options).status == "finished"
    screen = "".join(capsys.readouterr())
    assert "resuming from step 7" in screen and "training a tokenizer" not in screen

    copy = place.download(tmp_path / "copy")
    assert metrics(copy, "loss") == metrics(tmp_path / "whole", "loss")
    assert same_weights(copy, tmp_path / "whole")
    assert place.saved_steps()[-1] == 12 and len(place.saved_steps()) <= 4
    files = [path for folder in (copy, place.disk) for path in folder.rglob("*") if path.is_file()]
    for key in (loopback_s3.SECRET, loopback_s3.KEY_ID):
        assert key not in screen and not [path for path in files if key.encode() in path.read_bytes()]
    assert stat.S_IMODE(next(place.disk.glob("*/runs/*")).stat().st_mode) == 0o700


def test_every_command_reads_from_a_bucket(place, corpus, chats, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store, text, lora = (f"{place.address}/{name}" for name in ("store", "texts/a.jsonl", "lora"))
    place.server.files.put(str(corpus), text)
    cli("prepare", f"{place.address}/texts/*.jsonl", "--vocab-size", 400, "--out", store)
    place.wipe()
    train(store, place.run, steps=3)
    copy = place.download(tmp_path / "copy")
    place.wipe()

    assert cli("eval", place.run, "--data", text, "--json") == cli("eval", copy, "--data", corpus, "--json")
    sample = ["--max-new-tokens", 4, "--seed", 0]
    assert cli("generate", f"{place.run}/checkpoints/step-3", *sample) == cli("generate", copy, *sample)
    cli("export", place.run, "--out", "model.gguf")
    assert cli("report", place.run, "--json")["runs"][place.run]["step"] == 3
    assert "steps" in cli("plan", "--data", store, "--init-from", place.run)
    train(corpus, tmp_path / "student", teacher=place.run, steps=1)
    assert not list(place.disk.glob("*/buckets/**/optimizer.safetensors"))

    options = {"init_from": place.run, "model": None, "lora_rank": 2, "steps": 4, "max_seq_len": 96, "replay_weight": 0}
    train(chats, tmp_path / "whole", **options)
    train(chats, lora, stop_after=2, **options)
    place.wipe()
    train(chats, lora, **options)
    place.wipe()
    scores = [cli("eval", name, "--data", chats, "--json") for name in (f"{lora}/adapter", tmp_path / "whole/adapter")]
    assert scores[0] == scores[1]
    assert not list(tmp_path.glob("s3:*"))


def test_kept_checkpoints_reach_the_bucket_and_can_be_branched_from(place, corpus, tmp_path):
    train(corpus, place.run, steps=12, save_every=1, keep_every=3)
    assert {3, 6, 9, 12} <= set(place.saved_steps())
    place.wipe()
    train(corpus, tmp_path / "branch", branch_from=f"{place.run}/checkpoints/step-3")
    assert metrics(tmp_path / "branch", "loss") == metrics(place.download(tmp_path / "copy"), "loss")


def test_a_live_writer_keeps_others_out_and_a_dead_one_does_not(place, corpus, tmp_path):
    with place.training(corpus, tmp_path / "another disk") as job:
        wait_for(place.saved_steps)
        with pytest.raises(InputError, match="is writing to"):
            train(corpus, place.run, **ENDLESS)
        job.kill()
        job.wait()
    last = place.saved_steps()[-1] + 2
    train(corpus, place.run, stop_after=last, **ENDLESS)
    train(corpus, tmp_path / "whole", stop_after=last, **ENDLESS)
    assert metrics(place.download(tmp_path / "copy"), "loss") == metrics(tmp_path / "whole", "loss")


def test_a_writer_that_wakes_up_after_another_has_taken_over_stops(place, corpus, tmp_path):
    with place.training(corpus, tmp_path / "another disk") as job:
        wait_for(place.saved_steps)
        job.send_signal(signal.SIGSTOP)
        last = place.saved_steps()[-1] + 3
        train(corpus, place.run, stop_after=last, **ENDLESS)
        job.send_signal(signal.SIGCONT)
        assert job.wait(60) == 1
        assert "has taken over" in job.output()
    assert train(corpus, place.run, stop_after=last + 1, **ENDLESS).step == last + 1


def test_training_outlasts_an_outage_and_sigterm_uploads_before_the_exit(place, corpus, tmp_path):
    def steps_done():
        return len(metrics(next(place.disk.glob("*/runs/*/run"))))

    with place.training(corpus) as job:
        wait_for(place.saved_steps)
        os.kill(place.server.process.pid, signal.SIGSTOP)
        try:
            wait_for(lambda: "The last safe checkpoint is that of step" in job.output())
            before = steps_done()
            wait_for(lambda: steps_done() > before + 5)
        finally:
            os.kill(place.server.process.pid, signal.SIGCONT)
        wait_for(lambda: "is up to date again" in job.output())
        job.terminate()
        assert job.wait(60) == 75, job.output()
    assert place.saved_steps()[-1] == steps_done()
    assert json.loads(client.read(Address.of(place.run) / "run.json"))["status"] == "paused"


def test_a_run_is_not_finished_until_its_model_is_in_the_bucket(place, corpus, monkeypatch):
    upload = client.upload

    def failing(source, file, progress):
        if file.path.endswith("/model/model.safetensors"):
            raise client.BucketError("the bucket is full.")
        upload(source, file, progress)

    with monkeypatch.context() as patch:
        patch.setenv(LAPSE_VARIABLE, "0.1")
        patch.setattr(client, "upload", failing)
        with pytest.raises(RunError, match="only on this machine"):
            train(corpus, place.run, steps=2)
    assert json.loads(client.read(Address.of(place.run) / "run.json"))["status"] != "finished"
    place.wipe()
    assert train(corpus, place.run, steps=2).status == "finished"
    assert "model/model.safetensors" in place.names()


def test_a_checkpoint_whose_upload_broke_off_is_passed_over(place, corpus, tmp_path, capsys):
    for stop in (2, 4):
        train(corpus, place.run, steps=6, stop_after=stop)
    place.server.files.rm(f"{place.run}/checkpoints/step-4/state.json")
    place.wipe()
    train(corpus, place.run, steps=6)
    assert "resuming from step 2" in capsys.readouterr().out
    assert metrics(place.download(tmp_path / "copy"), "step") == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    "variables", [{"AWS_SECRET_ACCESS_KEY": "wrong"}, {"AWS_ACCESS_KEY_ID": loopback_s3.READER_KEY_ID}]
)
def test_keys_that_cannot_write_are_refused_before_any_work(place, corpus, monkeypatch, capsys, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match="AWS_SECRET_ACCESS_KEY"):
        train(corpus, place.run)
    assert "tokeni" not in "".join(capsys.readouterr())


def test_a_missing_bucket_is_not_made(place, corpus):
    with pytest.raises(InputError, match="Check that the bucket exists"):
        train(corpus, "s3://no-such-bucket/run")
    assert not place.server.files.exists("no-such-bucket")


def test_a_folder_that_holds_something_else_is_left_alone(place, corpus, cli):
    place.server.files.pipe_file(f"{place.run}/thesis.txt", b"mine")
    with pytest.raises(InputError, match="is not empty"):
        train(corpus, place.run)
    with pytest.raises(InputError, match="is not empty"):
        cli("prepare", corpus, "--out", place.run)
    assert place.names() == {"thesis.txt"}


def test_a_key_in_an_address_is_refused_and_not_repeated(corpus):
    with pytest.raises(InputError, match="Keys belong in the environment") as refusal:
        train(corpus, Path("s3://KEY:hunter2@bucket/run"))
    assert "hunter2" not in str(refusal.value)
