"""Jobs that lose a rank or a whole host, and come back. `make kill-check` runs these; they need root and SeaweedFS."""

import contextlib
import json
import shlex
import shutil
import sys

import psutil
import pytest
import yaml
from helpers import CLI, ROOT, SCRIPT, environment, flags, metrics, run, sentences, started, wait_for, write_jsonl
from hosts import Hosts

from minimind_ds.bench.hosts import ADDRESSES, two_hosts

LENGTH = 150
FLAGS = flags(None, None, steps=LENGTH, tokens_per_step=256, micro_batch_size=2, save_every=5)
DATA, OUT = "s3://runs/store", "s3://runs/run"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


class Site:
    """Two hosts and a bucket, which outlives both of their disks."""

    def __init__(self, hosts, variables):
        self.hosts = hosts
        self.variables = variables | {"XDG_CACHE_HOME": hosts.local, "OMP_NUM_THREADS": 1, "DS_ACCELERATOR": "cpu"}
        self.variables |= {"MINIMIND_DS_CLAIM_TIMEOUT": 3, "MINIMIND_DS_RANK_TIMEOUT": 10}

    def started(self, host, *command, **variables):
        return started(self.hosts.on(host, *command), environment(**self.variables | variables), cwd=ROOT)

    def run(self, *command):
        return run(self.hosts.on(0, *command), env=environment(**self.variables))

    def await_step(self, step, jobs):
        def has_reached():
            assert all(job.poll() is None for job in jobs), "".join(job.output() for job in jobs)
            return any(len(metrics(out)) >= step for out in self.hosts.folder.glob("disk*/*/runs/*/run"))

        wait_for(has_reached, seconds=300)

    def lose(self, host, job):
        for process in [*psutil.Process(job.pid).children(recursive=True), job]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        job.wait()
        for folder in self.hosts.disk(host).iterdir():
            shutil.rmtree(folder)

    def assert_as_if_unbroken(self, jobs):
        output = lambda: "".join(job.output() for job in jobs)  # noqa: E731
        assert [job.wait(400) for job in jobs] == [0] * len(jobs), output()
        assert "resuming from step" in output()
        whole, copy = self.hosts.folder / "whole", self.hosts.folder / "metrics.jsonl"
        self.run(*CLI, "train", *FLAGS, "--data", DATA, "--out", whole)
        self.run(sys.executable, "-c", f"import s3fs; s3fs.S3FileSystem().get('{OUT}/metrics.jsonl', '{copy}')")
        assert metrics(copy.parent, "loss") == pytest.approx(metrics(whole, "loss"), abs=1e-5)


@pytest.fixture
def site(tmp_path):
    (tmp_path / "s3").mkdir()
    with two_hosts() as network:
        hosts = Hosts(tmp_path, network)
        command = [sys.executable, ROOT / "benchmarks/loopback_s3.py", tmp_path / "s3", ADDRESSES[0]]
        with started(hosts.on(0, *command)) as server:
            wait_for(lambda: server.output().endswith("\n"))
            site = Site(hosts, json.loads(server.output()))
            corpus = write_jsonl(tmp_path / "text.jsonl", sentences(400))
            site.run(*CLI, "prepare", corpus, "--vocab-size", 400, "--out", DATA)
            yield site


def test_torchrun_restarts_after_a_rank_dies_and_goes_on_without_the_first_node(site):
    """The second host has torchrun's store, and the first one, whose name sorts first, has rank 0."""
    launcher = [*TORCHRUN, "--nnodes", "1:2", "--max-restarts", 3, "--rdzv-backend", "c10d", "--rdzv-id", "run"]
    launcher += ["--rdzv-endpoint", "host1:29400", "--rdzv-conf", "last_call_timeout=5"]
    command = [*launcher, SCRIPT, *FLAGS, "--data", DATA, "--out", OUT]
    with site.started(1, *command) as second, site.started(0, *command) as first:
        site.await_step(30, [first, second])
        assert "x ranks 2" in first.output()
        psutil.Process(second.pid).children()[0].kill()
        site.await_step(80, [first, second])
        site.lose(0, first)
        site.assert_as_if_unbroken([second])
        assert "x ranks 1" in second.output()


def test_the_kubernetes_jobs_command_outlives_its_first_pod(site):
    _, job = yaml.safe_load_all((ROOT / "launch/kubernetes.yaml").read_text())
    (container,) = job["spec"]["template"]["spec"]["containers"]
    variables = {one["name"]: one.get("value") for one in container["env"]} | {"MASTER_ADDR": "host0"}
    assert int(variables["NNODES"]) == job["spec"]["completions"] == job["spec"]["parallelism"]
    command = [ROOT / "docker/entrypoint.sh", *(word.replace("BUCKET", "runs") for word in container["args"]), *FLAGS]

    def pod(index):
        return site.started(index, *command, **variables | {"NODE_RANK": index})

    with pod(0) as first, pod(1) as second:
        site.await_step(60, [first, second])
        site.lose(0, first)
        assert second.wait(60) != 0
    with pod(0) as first, pod(1) as second:
        site.assert_as_if_unbroken([first, second])


def test_the_skypilot_tasks_command_comes_back_on_more_nodes(site):
    script = yaml.safe_load((ROOT / "launch/skypilot.yaml").read_text())["run"]

    def node(rank, count):
        variables = {"SKYPILOT_NUM_NODES": count, "SKYPILOT_NODE_RANK": rank, "SKYPILOT_NUM_GPUS_PER_NODE": 1}
        variables |= {"SKYPILOT_NODE_IPS": "\n".join(ADDRESSES[:count]), "DATA": DATA, "OUT": OUT}
        return site.started(rank, "bash", "-c", script, FLAGS=shlex.join(FLAGS), **variables)

    with node(0, 1) as alone:
        site.await_step(100, [alone])
        site.lose(0, alone)
    with node(0, 2) as first, node(1, 2) as second:
        site.assert_as_if_unbroken([first, second])
