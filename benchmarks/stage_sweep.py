"""Train one stage on a task of stage_tasks.py once for each set of flags, and print each model's score.

    python benchmarks/stage_sweep.py results/sweep runs/base tasks/dates/chats.jsonl "" "--lr 1e-3" "--lr 4e-3"

A line has the share of right greedy answers, and the last validation loss. Finished runs are not repeated.
"""

from __future__ import annotations

import contextlib
import io
import json
import sys
from pathlib import Path

from minimind_ds.cli.main import dispatch
from minimind_ds.run_files import METRICS, read_lines, read_run


def main(folder: str, base: str, data: str, *each_flags: str) -> None:
    task, stage = Path(data).parent, Path(data).stem
    tools = ["--tools", "calculator"] * (task.name == "calculator")
    scoring = ["--reward", "answer", *tools, "--max-new-tokens", "80" if tools else "24"]
    for flags in each_flags:
        out = Path(folder, f"{task.name}-{stage}{flags.replace('--', ',').replace(' ', '')}")
        command = ["train", "--data", data, "--init-from", base, "--out", str(out), "--no-compile", *flags.split()]
        with contextlib.redirect_stdout(sys.stderr):
            dispatch(command + scoring * (stage == "prompts"))
        with contextlib.redirect_stdout(io.StringIO()) as output:
            dispatch(["eval", str(out), "--data", str(task / "test.jsonl"), *scoring, "--json"])
        figures, settings = json.loads(output.getvalue()), read_run(out)["settings"]
        last = read_lines(out / METRICS)[-1]
        print(
            f"{out.name}: {settings['optimizer']} at {settings['lr']:g}, {last['step']} steps, "
            f"{figures['reward']:.1%} right, validation loss {last['valid_loss']:.4f}",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
