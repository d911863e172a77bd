"""The host's time for a step, in this checkout and in others: python benchmarks/host_time.py OTHER_CHECKOUT...

The model has 8 layers at toy widths, so that a step is nearly all Python and dispatch. A shared machine's speed
drifts by more than the differences here, so the runs take turns every few tenths of a second.
"""

from __future__ import annotations

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from minimind_ds.data.read.demo_text import write_demo_text
from minimind_ds.run_files import METRICS, read_lines

TOY_MODEL = {
    "num_hidden_layers": 8,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 512,
    "tie_word_embeddings": True,
}
FLAGS = "--max-seq-len 16 --micro-batch-size 1 --accumulation-steps 2 --steps 100000 --lr 1e-4"
WARM_UP_STEPS, TURNS, TURN_SECONDS = 5, 25, 0.4


def median_step_seconds(commands: list[tuple[list[str], Path, Path]]) -> list[float]:
    """For each (command, working folder, run folder). The few steps that span a pause do not move a median."""
    with ExitStack() as stack:
        runs = []
        for command, checkout, out in commands:
            environment = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
            run = stack.enter_context(subprocess.Popen(command, cwd=checkout, env=environment, stdout=sys.stderr))
            stack.callback(run.kill)
            while len(read_lines(out / METRICS)) < WARM_UP_STEPS:
                if run.poll() is not None:
                    sys.exit(f"the run in {checkout} failed")
                time.sleep(0.1)
            run.send_signal(signal.SIGSTOP)
            runs.append(run)
        for run in runs * TURNS:
            run.send_signal(signal.SIGCONT)
            time.sleep(TURN_SECONDS)
            run.send_signal(signal.SIGSTOP)
    steps = [read_lines(out / METRICS)[WARM_UP_STEPS:] for _, _, out in commands]
    return [statistics.median(step["tokens"] / step["tokens_per_second"] for step in own) for own in steps]


def main(scratch: Path, others: list[str]) -> None:
    (scratch / "config.json").write_text(json.dumps(TOY_MODEL))
    shared = [*FLAGS.split(), "--model", str(scratch / "config.json"), "--data", str(write_demo_text(scratch))]
    checkouts = [Path(__file__).resolve().parent.parent, *(Path(other).resolve() for other in others)]
    commands = []
    for number, checkout in enumerate(checkouts):
        out = scratch / str(number)
        commands.append(([sys.executable, "-m", "minimind_ds", "train", *shared, "--out", str(out)], checkout, out))
    seconds = median_step_seconds(commands)
    for checkout, own in zip(checkouts, seconds, strict=True):
        print(f"{checkout}: {own * 1000:.1f} ms a step; this checkout takes {seconds[0] / own:.2f} of that")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), sys.argv[1:])
