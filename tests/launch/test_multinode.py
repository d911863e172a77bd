"""Two hosts, made as network namespaces. Each has its own name, cache and run folder, so nothing is shared."""

import contextlib
import json
import os
import re
import shlex
import shutil
import sys

import pytest
from helpers import (
    CLI,
    DEEPSPEED,
    SCRIPT,
    environment,
    flags,
    metrics,
    run,
    started,
    status,
    train,
    wait_for,
    wait_for_step,
)
from hosts import Hosts

from minimind_ds.bench.hosts import two_hosts
from minimind_ds.config.compression import LEVELS, bytes_a_value
from minimind_ds.errors import InputError
from minimind_ds.model.presets import PRESETS

RUN = {"steps": 4, "tokens_per_step": 256, "micro_batch_size": 2}


def needs(*programs):
    missing = [name for name in programs if not shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")]
    return pytest.mark.skipif(bool(missing) or os.geteuid() != 0, reason=f"needs root and {', '.join(programs)}")


def flags_on(hosts, corpus, **changes):
    return flags(corpus, hosts.local / "run", cache_dir=hosts.local / "cache", **RUN | changes)


@pytest.fixture
def hosts(tmp_path):
    with contextlib.ExitStack() as stack:
        try:
            made = stack.enter_context(two_hosts())
        except InputError as error:
            pytest.skip(str(error))
        yield Hosts(tmp_path, made)


@pytest.fixture
def ssh_environment(hosts, tmp_path):
    """An sshd on each host, and an `ssh` on PATH that holds the key for them."""
    key, wrapper = tmp_path / "key", tmp_path / "bin/ssh"
    run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key])
    wrapper.parent.mkdir()
    options = f"-F /dev/null -i {key} -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o LogLevel=error"
    wrapper.write_text(f'#!/bin/sh\nexec {shlex.quote(shutil.which("ssh"))} {options} "$@"\n')
    wrapper.chmod(0o755)
    server = ["/usr/sbin/sshd", "-De", "-f", "/dev/null", "-h", key, f"-oAuthorizedKeysFile={key}.pub"]
    server += ["-oStrictModes=no", "-oPidFile=none", "-oUsePAM=yes"]
    with started(hosts.on(0, *server)) as first, started(hosts.on(1, *server)) as second:
        wait_for(lambda: all("listening" in daemon.output() for daemon in (first, second)), seconds=20)
        env = environment(OMPI_ALLOW_RUN_AS_ROOT=1, OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1)
        yield env | {"PATH": f"{wrapper.parent}:{env['PATH']}"}


def assert_single_host_losses(hosts, corpus, **changes):
    out = hosts.disk(0) / "run"
    train(corpus, hosts.folder / "alone", **RUN | changes)
    assert json.loads((out / "run.json").read_text())["ranks"] == 2
    assert metrics(out, "loss") == pytest.approx(metrics(hosts.folder / "alone", "loss"), abs=1e-4)
    # The second host built a store of its own with the tokenizer that it was sent, and never had a checkpoint.
    assert [path.name for path in (hosts.disk(1) / "cache").iterdir()] == ["stores"]
    assert not (hosts.disk(1) / "run/checkpoints").exists()


@needs("ip")
def test_no_ssh_survives_a_cut_link(hosts, corpus):
    long_run, out = {"steps": 10_000, "save_every": 2, "warmup_steps": 0}, hosts.disk(0) / "run"
    with hosts.without_ssh(SCRIPT, *flags_on(hosts, corpus, **long_run)) as nodes:
        wait_for_step(out, 4, nodes[0])
        hosts.link("down")
        assert [node.wait(60) for node in nodes] == [1, 1]
        assert all("a link went down" in node.output() for node in nodes)
    assert status(out) == "failed"
    hosts.link("up")
    long_run["stop_after"] = len(metrics(out)) + 3
    with hosts.without_ssh(SCRIPT, *flags_on(hosts, corpus, resume="require", **long_run)) as nodes:
        assert [node.wait(180) for node in nodes] == [0, 0], "".join(node.output() for node in nodes)
    assert_single_host_losses(hosts, corpus, **long_run)


@needs("ip", "sshd", "pdsh")
def test_a_hostfile_over_ssh(hosts, ssh_environment, corpus):
    run(hosts.on(0, *DEEPSPEED, "--hostfile", hosts.hostfile, SCRIPT, *flags_on(hosts, corpus)), env=ssh_environment)
    assert_single_host_losses(hosts, corpus)


@needs("ip", "sshd", "mpirun")
def test_the_openmpi_launcher(hosts, ssh_environment, corpus):
    launcher = [*DEEPSPEED, "--hostfile", hosts.hostfile, "--launcher", "openmpi"]
    run(hosts.on(0, *launcher, SCRIPT, *flags_on(hosts, corpus)), env=ssh_environment)
    assert_single_host_losses(hosts, corpus)


@needs("ip", "sshd", "mpirun")
def test_doctor_times_the_network_under_mpirun(hosts, ssh_environment):
    command = [
        "mpirun",
        "--hostfile",
        hosts.hostfile,
        "-x",
        "PYTHONPATH",
        sys.executable,
        "-m",
        "minimind_ds",
        "doctor",
    ]
    assert "on 2 ranks" in run(hosts.on(0, *command), env=ssh_environment).stdout


@needs("ip", "tc")
def test_a_slow_link_gets_compression_and_more_gpus_in_a_node_add_nothing_to_it(hosts, corpus, tmp_path):
    """What the first host really sends is set beside the parameters, less the start, which a shorter run has too."""
    hosts.network.limit(250_000)
    sent = {}
    for steps in (2, 22):
        options = {"precision": "auto", "steps": 100, "stop_after": steps, "tokens_per_step": 128}
        command = [*CLI, "train", *flags(corpus, tmp_path / "run", **options)]
        before = hosts.network.sent_bytes()
        output = run(hosts.network.job(command, ranks_each=2)).stdout
        sent[steps] = hosts.network.sent_bytes() - before
    level = re.search(r"link +compression (int\d)", output)[1]
    rounded = PRESETS["tiny"].parameters / 2 * sum(map(bytes_a_value, LEVELS[level][:2]))
    assert (sent[22] - sent[2]) / 20 < 2 * rounded + 10_000  # the messages' headers weigh much beside so small a model
    assert metrics(tmp_path / "run", "step") == list(range(1, 23))
