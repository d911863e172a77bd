"""What ranks open to the network, what they accept from it, and how long they wait for a broken link."""

import pickle
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import CLI, flags, run, started_ranks

from minimind_ds.errors import InputError, RankError
from minimind_ds.generation.episode import Episode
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
