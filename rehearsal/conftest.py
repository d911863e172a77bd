"""The CUDA path on the null driver. `make gpu-rehearsal` runs this folder; it checks no numbers."""

import json
import os
import re
import struct
import sys
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import pytest
from helpers import ROOT, environment, run

from minimind_ds.data.read.demo_text import write_demo_text
from minimind_ds.model.hf_config import to_config
from minimind_ds.model.presets import PRESETS
from minimind_ds.runtime.launch_env import deepspeed_command

CARDS = {
    "3090": {"NULL_CC": 86, "NULL_GB": 24},
    "t4": {"NULL_CC": 75, "NULL_GB": 16},
    "h100": {"NULL_CC": 90, "NULL_GB": 80},
    "v100": {"NULL_CC": 70, "NULL_GB": 16},
}


def pytest_configure():
    if "REHEARSAL_HOME" not in os.environ:
        raise pytest.UsageError("the rehearsal needs the null driver: run `make gpu-rehearsal`")


@dataclass
class Observed:
    out: Path
    counts: list  # before the first step, and after each

    @property
    def engine(self):
        return json.loads((self.out / "run.json").read_text())["summary"]["engine"]

    @property
    def warnings(self):
        events = map(json.loads, (self.out / "events.jsonl").read_text().splitlines())
        return [event["message"] for event in events if event["kind"] == "warning"]

    def most_in_a_step(self, *names):
        """Of the steps after the first, in which Triton tunes its kernels."""
        return max(sum(after[name] - before[name] for name in names) for before, after in pairwise(self.counts[1:]))

    @property
    def has_cuda_graphs(self):
        return ", CUDA graphs" in self.engine

    def assert_smooth(self, engine):
        assert self.engine.replace(", CUDA graphs", "").endswith(engine)
        assert self.warnings == []
        assert self.counts[-1]["graph_breaks"] == 0
        assert self.counts[-1]["graphs"] == self.counts[0]["graphs"], "it compiled again after the warm-up"


class Machine:
    """A machine with null cards, on which commands run as processes."""

    def __init__(self, folder, store):
        self.folder, self.store = folder, store
        # The 26M model's widths. Two layers compile sooner than eight, to the same kernels.
        self.shallow_model = folder / "config.json"
        self.shallow_model.write_text(json.dumps(to_config(replace(PRESETS["26m"], layers=2))))

    def environment(self, card="3090", **variables):
        return environment(**{"NULL_COUNTS": self.folder / "counts", "OMP_NUM_THREADS": 1, **CARDS[card], **variables})

    def run(self, command, card="3090", check=True, **variables):
        return run(command, timeout=3000, check=check, env=self.environment(card, **variables), cwd=ROOT)

    def counts(self):
        """The driver's, of all processes so far."""
        names = ("aten", "triton", "matmuls", "waits")
        return dict(zip(names, struct.unpack_from("4q", (self.folder / "counts").read_bytes()), strict=True))

    def flags(self, name, more=""):
        shared = f"--data {self.store} --model {self.shallow_model} --steps 100 --stop-after 4"
        return [*shared.split(), "--out", str(self.folder / name), *more.split()]

    def train(self, runs, card="3090", ballast_bytes=0, ranks=1, **variables):
        """`runs` gives the further flags for each run folder's name. They follow each other in one process."""
        asked = [{"flags": self.flags(name, more), "ballast_bytes": ballast_bytes} for name, more in runs.items()]
        result = self.folder / "result.json"
        own_counts = ["--no_local_rank", "--no_python", "sh", "-c", 'NULL_COUNTS=$NULL_COUNTS-$RANK exec "$@"', "sh"]
        launcher = [*deepspeed_command(ranks), *own_counts] if ranks > 1 else []
        command = [*launcher, sys.executable, ROOT / "rehearsal/observed.py", result, json.dumps(asked)]
        output = self.run(command, card, **{"NULL_GPUS": ranks} | variables).stdout
        assert not re.search(r"_inductor/.*UserWarning", output), output
        counts = json.loads(result.read_text())
        return {name: Observed(self.folder / name, own) for name, own in zip(runs, counts, strict=True)}


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    run([sys.executable, "-m", "minimind_ds", "prepare", write_demo_text(folder), "--out", folder / "store"])
    return folder / "store"


@pytest.fixture
def machine(tmp_path, store):
    return Machine(tmp_path, store)
