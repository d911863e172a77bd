"""Kill a run at random moments, on changing rank counts and stages, and compare it with an unbroken one.

kill_and_resume.py [disk] [bucket]. On a disk the run's folder stays. In a bucket, each kill also wipes the machine.
"""

from __future__ import annotations

import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import loopback_s3

from minimind_ds.buckets.claim import LAPSE_VARIABLE
from minimind_ds.data.read.demo_text import write_demo_text
from minimind_ds.run_files import METRICS, read_lines
from minimind_ds.runtime.launch_env import LOOPBACK, child_environment, free_port

KILLS, STEPS, TOLERANCE = 20, 300, 1e-6
FLAGS = f"--model tiny --max-seq-len 64 --tokens-per-step 768 --steps {STEPS}"
FLAGS += " --precision fp32 --no-compile --report-to none"
CONFIGS = ("zero1", "zero2", "zero3", "zero2_offload")


class Trial:
    """One run that is killed again and again. All that its machine keeps is in `disk`."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.disk = folder, folder / "disk"
        self._data = write_demo_text(folder)
        self._chance = random.Random(0)

    def start(self, out: Path | str, ranks: int, *flags: str) -> list[subprocess.Popen[bytes]]:
        command = [sys.executable, "-m", "minimind_ds", "train", *FLAGS.split(), *flags]
        command += ["--data", str(self._data), "--out", str(out), "--cache-dir", str(self.disk)]
        shared = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(free_port())}
        environments = (child_environment(RANK=str(rank), LOCAL_RANK=str(rank), **shared) for rank in range(ranks))
        with (self.folder / "log").open("w") as log:
            return [subprocess.Popen(command, env=env, stdout=log, stderr=log) for env in environments]

    def kill_once(self, out: Path | str, progress: Callable[[], int]) -> None:
        """Starts the run, and kills it soon after `progress` has grown."""
        count, config, before = self._chance.choice([1, 1, 2, 3]), self._chance.choice(CONFIGS), progress()
        ranks = self.start(out, count, "--save-every", "1", "--deepspeed_config", config)
        if self._chance.random() < 0.9:  # else the kill comes during start-up
            while progress() <= before:
                if ranks[0].poll() is not None:
                    sys.exit(f"the run ended by itself:\n{(self.folder / 'log').read_text()}")
                time.sleep(0.02)
        time.sleep(self._chance.uniform(0, 0.2))
        for rank in self._chance.sample(ranks, count):
            rank.kill()
            rank.wait()
        print(f"killed {count} ranks with {config}, at step {progress()}", flush=True)

    def finish(self, out: Path | str) -> None:
        if self.start(out, 1)[0].wait():
            sys.exit(f"{out} did not finish:\n{(self.folder / 'log').read_text()}")


def on_a_disk(trial: Trial) -> Path:
    out, in_a_save = trial.folder / "on-a-disk", 0
    for _ in range(KILLS):
        trial.kill_once(out, lambda: len(read_lines(out / METRICS)))
        in_a_save += any(out.glob("checkpoints/.step-*"))
    trial.finish(out)
    print(f"{in_a_save} of {KILLS} kills came during a save")
    return out


def in_a_bucket(trial: Trial) -> Path:
    out, copy, in_an_upload = f"s3://{loopback_s3.BUCKET}/run", trial.folder / "from-the-bucket", 0
    os.environ[LAPSE_VARIABLE] = "2"
    (trial.folder / "s3").mkdir()
    with loopback_s3.serving(trial.folder / "s3") as server:

        def newest_step(ending: str = "state.json") -> int:
            names = [name for name in server.files.find(f"{out}/checkpoints") if name.endswith(ending)]
            return max((int(name.split("/")[-2].removeprefix("step-")) for name in names), default=0)

        for _ in range(KILLS):
            trial.kill_once(out, newest_step)
            in_an_upload += newest_step(ending="") > newest_step()
            shutil.rmtree(trial.disk, ignore_errors=True)
        trial.finish(out)
        server.files.get(f"{out}/{METRICS}", str(copy / METRICS))
    print(f"{in_an_upload} of {KILLS} kills left half a checkpoint in the bucket")
    return copy


def main(trial: Trial, places: list[str]) -> int:
    trial.finish(trial.folder / "whole")
    theirs, status = read_lines(trial.folder / "whole" / METRICS), 0
    for place in places:
        ours = read_lines({"disk": on_a_disk, "bucket": in_a_bucket}[place](trial) / METRICS)
        gap = max(abs(a["loss"] - b["loss"]) for a, b in zip(ours, theirs, strict=True))
        ends = ours[-1]["valid_loss"], theirs[-1]["valid_loss"]
        print(f"{place}: the largest difference in any step's loss is {gap:.1e}")
        print(f"validation loss {ends[0]:.7f}, and {ends[1]:.7f} unbroken")
        has_every_step = [record["step"] for record in ours] == list(range(1, STEPS + 1))
        status |= max(gap, abs(ends[0] - ends[1])) > TOLERANCE or not has_every_step
    return status


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Trial(Path(scratch)), sys.argv[1:] or ["disk", "bucket"]))
