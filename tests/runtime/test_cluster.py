"""What ranks open to the network, what they accept from it, and how long they wait for a broken link."""

import os
import pickle
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch.distributed as dist
from helpers import CLI, flags, run, started_ranks, train, wait_for_step

from minimind_ds.errors import InputError, RankError
from minimind_ds.generation.episode import Episode
from minimind_ds.run_files import read_run
from minimind_ds.runtime import plain_data, rendezvous


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_records_paths_and_errors_pass_between_ranks():
    value = {1: [Episode(failure="long"), Path("a"), {"b"}, None, 0.5]}
    assert plain_data.decode(plain_data.encode(value)) == value
    assert type(plain_data.decode(plain_data.encode(InputError("bad")))) is InputError


def test_a_message_that_would_call_a_function_is_refused(tmp_path):
    from minimind_ds import files, worker

    mark = tmp_path / "ran"
    messages = [
        pickle.dumps(Calls(open, str(mark), "w")),
        pickle.dumps(Calls(subprocess.Popen, ["touch", str(mark)])),
        pickle.dumps(Calls(files.write_json, mark, 1)),
        pickle.dumps(Calls(worker.Worker)),
        pickle.dumps(Calls(subprocess.Popen, ["touch", str(mark)]), 0).replace(
            b"subprocess\n", b"minimind_ds.worker\nsubprocess."
        ),
    ]
    for message in messages:
        with pytest.raises(RankError, match="no plain data"):
            plain_data.decode(message)
    assert not mark.exists()


@pytest.mark.parametrize(
    ("variables", "is_one_machine"),
    [
        ({"MASTER_ADDR": "127.0.0.1"}, True),
        ({"MASTER_ADDR": "node0", "LOCAL_SIZE": "2"}, True),
        ({"MASTER_ADDR": "node0"}, False),
        ({"MASTER_ADDR": "localhost", "LOCAL_WORLD_SIZE": "1"}, False),  # the first node may call itself that
    ],
)
def test_which_jobs_stay_on_loopback(monkeypatch, variables, is_one_machine):
    monkeypatch.setattr("os.environ", {"WORLD_SIZE": "2", **variables})
    assert rendezvous._is_on_one_machine() == is_one_machine


def test_a_port_that_is_taken_is_named(corpus, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command, port = [*CLI, "train", *flags(corpus, tmp_path)], taken.getsockname()[1]
        with started_ranks(2, command, MASTER_PORT=port) as (first, _):
            assert first.wait(60) == 2
            assert "choose a free --master_port" in first.output()


def test_a_link_that_hangs_ends_the_rank_with_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIMIND_DS_RANK_TIMEOUT", "0.2")
    (tmp_path / "hang.py").write_text(
        "import time\nfrom minimind_ds.runtime import cluster\n"
        "with cluster._deadline_for_the_links(0):\n    pass\ntime.sleep(0.4)\nprint('passed', flush=True)\n"
        "with cluster._deadline_for_the_links(0):\n    time.sleep(100)\n"
    )
    ended = run([sys.executable, tmp_path / "hang.py"], check=False)
    assert ended.returncode == 1
    assert ended.stdout.startswith("passed") and "NCCL_P2P_DISABLE=1" in ended.stdout


def test_each_start_of_a_job_meets_anew_in_a_store_that_outlives_it():
    store, attempts = dist.HashStore(), []

    def rank(number, delay):
        time.sleep(delay)
        own = rendezvous.for_this_attempt(store, number, 3)
        own.add("came", 1)
        return own

    for delays in ((0, 0.05, 0), (0, 0.05, 0.1), (0.1, 0, 0)):  # rank 0 may first meet what the last start left
        with ThreadPoolExecutor(3) as ranks:
            attempts.append(list(ranks.map(rank, range(3), delays)))
    assert [own.add("came", 0) for attempt in attempts for own in attempt] == [3] * 9


def test_a_dead_rank_leaves_a_usable_checkpoint_and_a_whole_message(corpus, tmp_path, cli):
    """It dies between saves. During one, the other rank would wait for its heartbeat, and say something else."""
    options = {"steps": 10_000, "eval_every": 10_000}
    train(corpus, tmp_path, **options, stop_after=2)
    with started_ranks(2, [*CLI, "train", *flags(corpus, tmp_path, **options)]) as (first, second):
        wait_for_step(tmp_path, 6, first)
        second.kill()
        assert first.wait(60) == 1
    message = read_run(tmp_path)["message"]
    assert re.fullmatch(r"a rank died or a link went down \(rank 0: [A-Z][^!]{5,120}\)\. The same command .*", message)
    assert cli("generate", tmp_path, "--prompt", "the", "--max-new-tokens", 2).startswith("the")


def test_nccl_gets_the_interface_that_leads_to_the_master(monkeypatch):
    monkeypatch.setattr("os.environ", {"MASTER_ADDR": "127.0.0.1"})
    monkeypatch.setattr(rendezvous, "_interfaces", lambda: {"127.0.0.1": "lo", "192.0.2.1": "eth1"})
    rendezvous.choose_interface(on_one_host=False)
    assert (os.environ["GLOO_SOCKET_IFNAME"], os.environ["NCCL_SOCKET_IFNAME"]) == ("eth1", "=eth1")
