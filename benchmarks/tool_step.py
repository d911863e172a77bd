"""A GRPO step through the calculator, beside TRL's on the same model, prompts, tool and reward.

python benchmarks/tool_step.py MODEL_FOLDER PROMPTS.jsonl    with prompts as examples/word_problems.py writes them
"""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

STEPS, TRIALS = 4, 3  # the first step of each trial is not timed
PROMPTS, GROUP, NEW_TOKENS = 16, 8, 64
TRL_MICRO_BATCHES = (32, 128)


def trl_steps(model: str, prompts: str, micro_batch: int, out: str) -> None:
    """It prints the seconds of a step, the mean reward and the calls a reply."""
    import trl
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback
    from trl.chat_template_utils import qwen3_template

    from minimind_ds.rewards import answer
    from minimind_ds.tools.calculator import calculator as typed_calculator

    def calculator(expression: str):  # with no return type, so that TRL shows the model our very schema
        return typed_calculator(expression)

    calculator.__doc__ = typed_calculator.__doc__
    ends: list[float] = []

    class Timing(TrainerCallback):
        def on_step_end(self, *arguments: Any, **options: Any) -> None:
            ends.append(time.perf_counter())

    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.response_template = qwen3_template  # our template writes calls as Qwen's does
    records = map(json.loads, Path(prompts).read_bytes().splitlines())
    data = [{"prompt": [{"role": "user", "content": one["question"]}], "answer": one["answer"]} for one in records]
    sizes = {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": PROMPTS * GROUP // micro_batch}
    sizes |= {"num_generations": GROUP, "max_completion_length": NEW_TOKENS, "max_tool_calling_iterations": 3}
    plain = {
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "report_to": "none",
    }
    config = trl.GRPOConfig(out, max_steps=STEPS, logging_steps=STEPS, learning_rate=3e-5, **sizes, **plain)
    trainer = trl.GRPOTrainer(
        model,
        answer,
        config,
        Dataset.from_list(data),
        processing_class=tokenizer,
        tools=[calculator],
        callbacks=[Timing()],
    )
    trainer.train()
    logged = trainer.state.log_history[0]
    print(
        statistics.mean(end - start for start, end in pairwise(ends)), logged["reward"], logged["tools/call_frequency"]
    )


def our_steps(model: str, prompts: str, out: str) -> list[float]:
    flags = f"--reward answer --tools calculator --group-size {GROUP} --max-new-tokens {NEW_TOKENS} --precision fp32"
    flags += f" --max-seq-len 256 --steps 100 --stop-after {STEPS} --no-compile --report-to none"
    command = [sys.executable, "-m", "minimind_ds", "train", "--data", prompts, "--init-from", model, "--out", out]
    subprocess.run([*command, *flags.split()], check=True, capture_output=True)
    steps = list(map(json.loads, Path(out, "metrics.jsonl").read_bytes().splitlines()))
    seconds = statistics.mean(step["tokens"] / step["tokens_per_second"] for step in steps[1:])
    return [seconds, *(statistics.mean(step[key] for step in steps) for key in ("reward", "tool_calls"))]


def main(model: str, prompts: str) -> None:
    seconds: dict[str, list[float]] = {}
    for _ in range(TRIALS):
        for micro_batch in (None, *TRL_MICRO_BATCHES):
            with tempfile.TemporaryDirectory() as out:
                if micro_batch:
                    command = [sys.executable, __file__, model, prompts, str(micro_batch), out]
                    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
                    figures = list(map(float, printed.split()[-3:]))
                else:
                    figures = our_steps(model, prompts, out)
            name = f"TRL, micro-batch {micro_batch}" if micro_batch else "minimind-ds"
            seconds.setdefault(name, []).append(figures[0])
            print("{}: {:.2f} s a step, reward {:.2f}, {:.2f} calls a reply".format(name, *figures), flush=True)
    ours, *theirs = map(statistics.median, seconds.values())
    print(f"over the best TRL: {min(theirs) / ours:.2f}")


if __name__ == "__main__":
    if len(sys.argv) > 3:
        trl_steps(sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4])
    else:
        main(*sys.argv[1:])
