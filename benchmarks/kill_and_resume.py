"""Kill a run 30 times at random moments, on changing rank counts and stages, and compare it with an unbroken one."""

from __future__ import annotations

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from minimind_ds.data.read.demo_text import write_demo_text
from minimind_ds.files import default_cache_dir
from minimind_ds.run_files import METRICS, read_lines
from minimind_ds.runtime.launch_env import LOOPBACK, child_environment, free_port

KILLS, STEPS, TOLERANCE = 30, 200, 1e-4
FLAGS = f"--model tiny --max-seq-len 64 --tokens-per-step 768 --steps {STEPS}"
FLAGS += " --precision fp32 --no-compile --report-to none"


def start(out: Path, ranks: int, *flags: str) -> list[subprocess.Popen[bytes]]:
    data = write_demo_text(default_cache_dir())
    command = [
        sys.executable,
        "-m",
        "minimind_ds",
        "train",
        *FLAGS.split(),
        "--data",
        str(data),
        "--out",
        str(out),
        *flags,
    ]
    shared = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(free_port())}
    environments = (child_environment(RANK=str(rank), LOCAL_RANK=str(rank), **shared) for rank in range(ranks))
    return [
        subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) for env in environments
    ]


def main(folder: Path) -> int:
    chance, broken, whole = random.Random(0), folder / "broken", folder / "whole"
    mid_save = 0
    for kill in range(1, KILLS + 1):
        count, config = chance.choice([1, 1, 2, 3]), chance.choice(["zero1", "zero2", "zero3", "zero2_offload"])
        before = len(read_lines(broken / METRICS))
        ranks = start(broken, count, "--save-every", "1", "--deepspeed_config", config)
        if chance.random() < 0.9:  # else the kill comes during start-up
            while len(read_lines(broken / METRICS)) <= before:
                if ranks[0].poll() is not None:
                    sys.exit(f"the run ended by itself, with status {ranks[0].returncode}")
                time.sleep(0.05)
        time.sleep(chance.uniform(0, 0.3))
        for rank in chance.sample(ranks, count):
            with suppress(ProcessLookupError):
                os.kill(rank.pid, signal.SIGKILL)
            rank.wait()
        mid_save += any(broken.glob("checkpoints/.step-*"))
        print(f"kill {kill}: {count} ranks, {config}, at step {len(read_lines(broken / METRICS))}", flush=True)
    for out in (broken, whole):
        if start(out, 1)[0].wait():
            sys.exit(f"{out.name} did not finish")
    ours, theirs = (read_lines(out / METRICS) for out in (broken, whole))
    gap = max(abs(a["loss"] - b["loss"]) for a, b in zip(ours, theirs, strict=True))
    print(f"{mid_save} kills came during a save. Largest difference in any step's loss: {gap:.1e}")
    print(f"validation loss {ours[-1]['valid_loss']:.6f}, and {theirs[-1]['valid_loss']:.6f} unbroken")
    return int(gap > TOLERANCE or [record["step"] for record in ours] != list(range(1, STEPS + 1)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))
