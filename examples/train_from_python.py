"""A whole run from Python. The settings are the flags of `minimind-ds train`."""

import json
from pathlib import Path

from minimind_ds import TrainSettings, run_training

corpus = Path("runs/tables.txt")
corpus.parent.mkdir(exist_ok=True)
corpus.write_text("".join(f"{a} times {b} is {a * b}.\n" for a in range(30) for b in range(30)))

settings = TrainSettings(data=[corpus], out="runs/tables", model="tiny", steps=20, max_seq_len=64, compile=False)
result = run_training(settings)
losses = [json.loads(line)["loss"] for line in (result.out / "metrics.jsonl").read_text().splitlines()]
print(f"{result.status} at step {result.step}, loss {losses[0]:.2f} -> {losses[-1]:.2f}")
