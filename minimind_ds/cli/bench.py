"""`minimind-ds bench`."""

from __future__ import annotations

import statistics
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveInt

from minimind_ds.cli.output import JsonFlag, note, print_json, print_table
from minimind_ds.config.settings import CacheSettings, JobSettings, PrecisionFlag
from minimind_ds.config.units import Count, Seconds, show_bytes, show_seconds
from minimind_ds.errors import InputError
from minimind_ds.files import write_json

Suite = Literal["speed", "techniques", "accumulation", "convergence", "stages", "generation", "scaling"]


class Flags(CacheSettings):
    """Measure real tokens a second and memory on this device. Run nothing else meanwhile."""

    data: list[str] = Field(default_factory=list)
    """Text to train on. Default: the demo's."""
    valid: list[str] = Field(default_factory=list)
    """Validation text, for the convergence and the scaling suite."""
    tokenizer: str | None = None
    model: str | None = None
    """Default: 26m, and demo for the scaling suite alone."""
    max_seq_len: int = Field(default=512, ge=8)
    precision: PrecisionFlag = "auto"
    """For every contender."""
    suites: list[Suite] = Field(default=["speed", "techniques"], min_length=1)
    only: list[str] = Field(default_factory=list)
    """Run only the contenders whose name holds one of these words."""
    peers: Path | None = None
    """The repository's benchmarks folder, to add the MiniMind recipe, the Trainer, TRL and other generators."""
    tokens_per_step: Count | None = None
    """Default: 8192 on a CPU, 65536 on a GPU, and 4096 for the scaling suite alone."""
    micro_batch_sizes: list[PositiveInt] = Field(default_factory=list)
    """In speed and stages each contender gets its best; else the first holds. Default: 8 2 on a CPU, else 128 32."""
    steps: PositiveInt | None = None
    """Timed steps a trial. Default: 3 on a CPU, 20 on a GPU."""
    warm_up_steps: PositiveInt = 2
    """Steps before the timed ones."""
    repeats: PositiveInt = 3
    """Trials of each contender, taken in turns. In the scaling suite they are seeds."""
    convergence_tokens: Count = 1_048_576
    """Length of each run of the convergence and the scaling suite."""
    time_limit: Seconds | None = None
    """End the trials after this long, such as 5m, and report those that finished."""
    out: Path = Path("results/bench")
    """Where bench.json and bench.png go."""
    as_json: JsonFlag = False


def _row(name: str, row: dict[str, Any]) -> list[str]:
    if "error" in row:
        return [name, "out of time" if row["out_of_time"] else "failed", *["-"] * (len(HEADER) - 1)]
    return [
        name,
        f"{row['tokens_per_second']:,.0f}",
        f"{row['slowest']:,.0f} to {row['fastest']:,.0f}" if row["trials"] > 1 else "-",
        str(row["micro_batch_size"]),
        show_bytes(row["memory_bytes"]),
        f"{row['fill']:.1%}",
        "-" if row["data_wait"] is None else f"{row['data_wait']:.2%}",
        show_bytes(row["reduced_bytes"]) if row["reduced_bytes"] else "-",
        f"{row['startup_seconds']:.0f} s",
        f"{row['compile_seconds']:.0f} s",
    ]


HEADER = ["tokens/s", "spread", "micro-batch", "memory", "fill", "data wait", "reduced", "start-up", "compile"]


SCALING_HEADER = ["compression", "a step", "sent", "loss over one host's", "time to its loss", "against one host"]


def _scaling_row(name: str, row: dict[str, Any]) -> list[str]:
    return [
        name,
        row["compression"] or "-",
        show_seconds(row["step_seconds"]),
        show_bytes(row["sent_bytes"]),
        ", ".join(f"{gap:+.3f}" for gap in row["loss_gaps"]),
        f"{row['seconds_to_the_loss']:,.1f} s",
        f"{row['over_one_host']:.2f}x",
    ]


def run(flags: Flags) -> int:
    """Do the command, and return its exit status."""
    deadline = time.monotonic() + flags.time_limit if flags.time_limit else None
    from minimind_ds.bench import runner, suites, workload
    from minimind_ds.bench.generation import generation
    from minimind_ds.bench.plot import plot
    from minimind_ds.data.read.demo_text import write_demo_text
    from minimind_ds.data.store.cache import Cache
    from minimind_ds.runtime import device as devices

    if flags.peers and not (flags.peers / "trainer.py").is_file():
        raise InputError(f"--peers {flags.peers} is not the repository's benchmarks folder")
    cache = Cache(flags, note)
    device, arithmetic, gpus = runner.machine(flags.precision)
    on_gpu = device.type == "cuda"
    if on_gpu and "scaling" in flags.suites:
        raise InputError("the scaling suite makes two hosts of one CPU core each. Run it with DS_ACCELERATOR=cpu.")
    only_scaling = flags.suites == ["scaling"]
    model = flags.model or ("demo" if only_scaling else "26m")
    shared = flags.model_dump(include=set(JobSettings.model_fields) - {"steps"}) | {"model": model}
    settings = JobSettings.model_validate(shared | {"data": flags.data or [str(write_demo_text(cache.folder))]})
    usual_step = 65536 if on_gpu else 4096 if only_scaling else 8192
    rows = max(1, (flags.tokens_per_step or usual_step) // flags.max_seq_len)
    title = f"{model} on {devices.name(device)}, {arithmetic}, torch {version('torch')}"
    results: dict[str, Any] = {"title": title, "flags": flags.model_dump(mode="json"), "suites": {}}
    with tempfile.TemporaryDirectory(prefix="minimind-ds-bench-") as scratch:
        work = workload.prepare(settings, cache, Path(scratch) / "workload")
        bench = suites.Bench(
            runner.Runner(work, flags.peers, arithmetic, rows, Path(scratch), deadline, gpus),
            device,
            arithmetic,
            flags.micro_batch_sizes or ([128, 32] if on_gpu else [8, 2]),
            flags.steps or (20 if on_gpu else 3),
            flags.warm_up_steps,
            flags.repeats,
            flags.only,
            note,
        )
        by_name = {
            "speed": bench.speed,
            "techniques": bench.techniques,
            "accumulation": bench.accumulation,
            "stages": lambda: bench.stages(cache),
            "generation": lambda: generation(work, flags.peers, device, arithmetic, flags.repeats, note),
            "convergence": lambda: bench.convergence(flags.convergence_tokens),
            "scaling": lambda: bench.scaling(flags.convergence_tokens, flags.precision),
        }
        for name in flags.suites:
            results["suites"][name] = by_name[name]()
            write_json(flags.out / "bench.json", results)
    plot(results["suites"], title, flags.out / "bench.png")
    if flags.as_json:
        print_json(results)
    else:
        _print(results)
    trials = [row for suite in results["suites"].values() for row in suite.get("table", {}).values()]
    return int(any("error" in row and not row["out_of_time"] for row in trials))


def _print(results: dict[str, Any]) -> None:
    print(results["title"])
    for name, suite in results["suites"].items():
        print()
        if "table" in suite:
            print_table([[name, *HEADER], *(_row(label, row) for label, row in suite["table"].items())])
        if "hosts" in suite:
            print_table([[name, *SCALING_HEADER], *(_scaling_row(*row) for row in suite["hosts"].items())])
        if "matmul_flops" in suite:
            flops, per_token = suite["matmul_flops"], suite["flops_per_token"]
            print(f"ceiling: {flops / per_token:,.0f} tokens/s, from matmuls at {flops / 1e9:,.0f} GFLOP/s")
        for label, rates in suite.get("reply_tokens_per_second", {}).items():
            print(
                f"{label}: {statistics.median(rates):,.0f} reply tokens/s, from {min(rates):,.0f} to {max(rates):,.0f}"
            )
        if "ceiling" in suite:
            print(f"ceiling: {suite['ceiling']:,.0f} reply tokens/s, from the rates of matmuls and of memory")
        if "loss_gap" in suite:
            print(f"largest gap between the splits' losses: {suite['loss_gap']:.1e}")
        for label, points in suite.get("curves", {}).items():
            print(f"{label}: validation loss {points[-1]['valid_loss']:.4f} after {points[-1]['seconds']:,.0f} s")
        for label, ratio in suite["ratios"].items():
            print(f"{label}: {ratio:.2f}")
