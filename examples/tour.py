"""A small model through every stage, on a CPU and with no download: python examples/tour.py [FOLDER]

It prints each command, and at the end what each stage gained on held-out data. Run it again to go on after a stop.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import shlex
import sys
from pathlib import Path

from sums import write_sums

from minimind_ds.commands.main import dispatch
from minimind_ds.data.read.demo_text import write_demo_text
from minimind_ds.files import default_cache_dir
from minimind_ds.run_files import METRICS, read_lines

SHARED = "--max-seq-len 256 --no-compile --report-to none"  # compiling would take longer than it saves
REWARD = "--data prompts.jsonl --valid valid-prompts.jsonl --reward answer --max-new-tokens 16"


def command(line: str) -> None:
    print(f"\n$ minimind-ds {line}", flush=True)
    if status := dispatch(shlex.split(line)):
        sys.exit(status)


def train(out: str, flags: str) -> list[dict]:
    """Returns the run's metrics."""
    command(f"train --out {out} {flags} {SHARED}")
    return read_lines(Path(out, METRICS))


def held_out(model: str, data: str, figure: str = "loss") -> float:
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(io.StringIO()):
        dispatch(["eval", model, "--data", data, "--json"])
    return json.loads(output.getvalue())[figure]


def main(folder: Path) -> None:
    if not (folder / "prompts.jsonl").is_file():
        write_sums(folder)
    text = shlex.quote(str(write_demo_text(default_cache_dir()).absolute()))
    os.chdir(folder)
    chats, gains = "--data chats.jsonl --valid valid-chats.jsonl", {}

    steps = train("pretrained", f"--data {text} --model demo --tokens 200k")
    gains["pretraining"] = f"loss on Python's documentation {steps[0]['loss']:.2f} -> {steps[-1]['valid_loss']:.2f}"

    # A model this small has all of arithmetic to learn, so it takes far higher rates than the defaults.
    train("chat", f"{chats} --init-from pretrained --optimizer muon --lr 2e-3 --epochs 4")
    train("lora", f"{chats} --init-from chat --lora-rank 16 --epochs 1")
    losses = [held_out(model, "valid-chats.jsonl") for model in ("pretrained", "chat", "lora")]
    gains["chat"] = f"loss on replies to sums {losses[0]:.2f} -> {losses[1]:.2f}"
    gains["LoRA"] = f"loss on those replies {losses[1]:.2f} -> {losses[2]:.2f}"

    steps = train("dpo", "--data pairs.jsonl --valid valid-pairs.jsonl --init-from lora --steps 20 --lr 3e-5")
    gains["DPO"] = f"a whole sentence has gained on a curt reply in {steps[-1]['valid_reward_accuracy']:.0%} of pairs"

    before = train("before-grpo", f"{REWARD} --init-from dpo --steps 1 --lr 1e-12")[-1]["valid_reward"]
    after = train("grpo", f"{REWARD} --init-from dpo --steps 150 --optimizer muon --lr 3e-4")[-1]["valid_reward"]
    gains["GRPO"] = f"right sums {before:.0%} -> {after:.0%}"

    if not Path("sums.gguf").exists():
        command("export grpo --out sums.gguf")
    gains["export"] = f"{folder / 'sums.gguf'}, for llama.cpp and ollama"
    command("generate grpo --chat --prompt 'What is 17 + 25?' --temperature 0")
    print("\nWhat each stage gained, on held-out data:")
    for stage, gain in gains.items():
        print(f"  {stage:<12} {gain}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/tour"))
