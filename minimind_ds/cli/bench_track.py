"""`minimind-ds bench track`."""

from __future__ import annotations

import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from minimind_ds.cli.output import JsonFlag, note, print_json, print_table
from minimind_ds.config.settings import CacheSettings, JobSettings, PrecisionFlag
from minimind_ds.config.units import Count, Seconds, show_count
from minimind_ds.errors import InputError
from minimind_ds.files import write_json


class Flags(CacheSettings):
    """Train to a fixed validation loss, beside MiniMind's recipe, and report the time. Run nothing else meanwhile."""

    size: Literal["short", "long", "26m"] | None = None
    """short and long suit a CPU, and long has 10 tokens a parameter. Default: short, and 26m on a GPU."""
    data: list[str] = Field(default_factory=list)
    """Text to train on. Default: the source of Python's standard library."""
    valid: list[str] = Field(default_factory=list)
    """The validation set. Default: a part of --data."""
    loss: PositiveFloat | None = None
    """The target. Default: the track's own on the benchmark's corpus, and on any other the loss of our first run."""
    tokens: Count | None = None
    """The length of our first run. Default: the track's."""
    seeds: PositiveInt = 3
    """Runs of each contender."""
    checkout: Path | None = None
    """Another version's repository, to take part with its own defaults."""
    only: list[str] = Field(default_factory=list)
    """Run only the contenders whose name holds one of these words."""
    precision: PrecisionFlag = "auto"
    """For every contender."""
    time_limit: Seconds | None = None
    """End the runs after this long, such as 5m, and report those that finished."""
    out: Path = Path("results/bench")
    """Where track.json goes."""
    as_json: JsonFlag = False


def run(flags: Flags) -> int:
    """Do the command, and return its exit status."""
    deadline = time.monotonic() + flags.time_limit if flags.time_limit else None
    from minimind_ds.bench import runner, track, workload
    from minimind_ds.data.read.demo_text import write_library_source
    from minimind_ds.data.store.cache import Cache
    from minimind_ds.model.hf_config import to_config
    from minimind_ds.runtime import device as devices

    if flags.checkout and not (flags.checkout / "minimind_ds").is_dir():
        raise InputError(f"--checkout {flags.checkout} is no repository of minimind-ds")
    cache = Cache(flags, note)
    device, arithmetic, gpus = runner.machine(flags.precision)
    on_gpu = device.type == "cuda"
    size = flags.size or ("26m" if on_gpu else "short")
    chosen = track.TRACKS[size]._replace(tokens=flags.tokens or track.TRACKS[size].tokens)
    with tempfile.TemporaryDirectory(prefix="minimind-ds-track-") as scratch:
        write_json(model := Path(scratch) / "config.json", to_config(chosen.shape))
        data = flags.data or [str(write_library_source(cache.folder))]
        settings = JobSettings(**dict(flags.reading()), data=data, valid=flags.valid, model=str(model))
        work = workload.prepare(settings, cache, Path(scratch) / "workload")
        is_benchmark = work.fingerprint == track.BENCHMARK_CORPUS.get(chosen.shape.vocab_size)
        target = flags.loss or (chosen.loss if is_benchmark else None)
        race = track.Race(
            chosen, runner.Runner(work, None, arithmetic, 0, Path(scratch), deadline, gpus), flags.checkout, note
        )
        title = f"the {size} track on {devices.name(device)}, {arithmetic}, torch {version('torch')}"
        results: dict[str, Any] = {"title": title, "corpus": work.fingerprint} | race.run(
            flags.seeds, target, flags.only
        )
    write_json(flags.out / "track.json", results)
    (print_json if flags.as_json else _print)(results)
    return int(any("error" in row and not row["out_of_time"] for row in results["contenders"].values()))


def _row(name: str, row: dict[str, Any]) -> list[str]:
    if "error" in row:
        return [name, "out of time" if row["out_of_time"] else "failed", *["-"] * 4]

    def spread(figure: str, show: Any) -> str:
        mean, least, most = (show(row[figure][key]) for key in ("mean", "least", "most"))
        return f"{mean} ({least} to {most})" if row["seeds"] > 1 else str(mean)

    seconds = [spread(figure, "{:.1f}".format) for figure in ("seconds", "wall_seconds")]
    return [name, *seconds, spread("tokens", show_count), f"{row['flops']['mean']:.2e}", str(row["seeds"])]


def _print(results: dict[str, Any]) -> None:
    target = f", to a validation loss of {results['loss']:.3f}" if results["loss"] else ""
    print(f"{results['title']}{target}, on the corpus {results['corpus']}")
    header = ["", "seconds", "with start-up", "tokens", "FLOPs", "seeds"]
    print_table([header, *(_row(name, row) for name, row in results["contenders"].items())])
    for label, ratio in results["ratios"].items():
        print(f"{label}: {ratio:.2f}")
