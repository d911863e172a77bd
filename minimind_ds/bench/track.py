"""The track: how long each contender takes to train one model to one validation loss.

A learning rate decays over its run, so a curve cannot be read half way. Each contender is trained to its end instead,
for a length that is corrected until it ends at the target.
"""

from __future__ import annotations

import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from minimind_ds.bench.contenders import Contender
from minimind_ds.bench.runner import OutOfTime, Runner, step_seconds
from minimind_ds.errors import RunError
from minimind_ds.files import write_json
from minimind_ds.model.presets import PRESETS
from minimind_ds.model.shape import ModelShape
from minimind_ds.run_files import METRICS, read_lines

OURS, EARLIER, RECIPE = "minimind-ds", "the other checkout", "MiniMind's recipe"
# The loss falls by about this much when a run is e times as long, until two runs tell better.
# A result is corrected only for a gap within NEAR.
SLOPE, NEAR = 0.3, 0.025
MAX_TRIES, NOISY_TRIES, MAX_CORRECTION = 4, 3, 3.0
# The fingerprints of the corpus of docs/performance.md, with each vocabulary and its validation set.
BENCHMARK_CORPUS = {2048: "9ec3ecd865659f50", 6400: "a6e62765fd3fd338"}


class Track(NamedTuple):
    """A model, and about how many tokens it is trained for."""

    shape: ModelShape
    tokens: int
    loss: float  # the target on the benchmark's corpus
    # MiniMind's recipe, with the learning rate and the rows a step that did best, and how many times longer it needs.
    recipe_lr: float
    recipe_rows: int
    recipe_length: float


TRACKS = {
    "short": Track(PRESETS["demo"], 1_500_000, 3.56, 7e-4, 4, 3.1),
    "long": Track(ModelShape(64, 4, 1, 1, 64, 192, vocab_size=2048), 3_400_000, 3.59, 1e-3, 2, 2.2),
    # The target is the recipe's loss after one pass over the corpus.
    "26m": Track(PRESETS["26m"], 3_400_000, 3.427, 5e-4, 4, 2.466),
}


class TrackRun(NamedTuple):
    loss: float
    tokens: float
    seconds: float  # of its steps
    flops: float
    wall_seconds: float  # with start-up, compiling and evaluations

    def at(self, target: float, slope: float) -> TrackRun:
        """What a slightly longer or shorter run would have taken."""
        factor = math.exp((self.loss - target) / slope)
        added = self.seconds * (factor - 1)
        return TrackRun(
            target, self.tokens * factor, self.seconds + added, self.flops * factor, self.wall_seconds + added
        )


def run_to(target: float, tokens: float, train: Callable[[int], TrackRun]) -> TrackRun:
    """`train` takes a length in tokens, of which `tokens` is the first guess."""
    slope, tried = SLOPE, list[TrackRun]()
    for _ in range(MAX_TRIES):
        result = train(round(tokens))
        if tried and tried[-1].tokens != result.tokens:
            slope = max(SLOPE, (tried[-1].loss - result.loss) / math.log(result.tokens / tried[-1].tokens))
        tried.append(result)
        if abs(result.loss - target) <= NEAR:
            return result.at(target, slope)
        # Where the noise from run to run is greater than NEAR, more tries would only end near the target by luck.
        gaps = [one.loss - target for one in tried[-NOISY_TRIES:]]
        if len(gaps) == NOISY_TRIES and -3 * NEAR < min(gaps) < 0 < max(gaps) < 3 * NEAR:
            corrected = [one.at(target, SLOPE) for one in tried[-NOISY_TRIES:]]
            return TrackRun(*map(statistics.mean, zip(*corrected, strict=True)))
        tokens = min(MAX_CORRECTION * tokens, max(tokens / MAX_CORRECTION, result.at(target, slope).tokens))
    raise RunError(f"no run of {MAX_TRIES} ended near a loss of {target:.3f}; the last ended at {result.loss:.3f}")


@dataclass
class Race:
    """The contenders take turns, seed by seed."""

    track: Track
    runner: Runner
    other_checkout: Path | None
    say: Callable[[str], None]
    results: dict[str, list[TrackRun]] = field(default_factory=dict)

    def run(self, seeds: int, target: float | None, only: Sequence[str]) -> dict[str, Any]:
        """Without a `target`, it is the loss of our first run."""
        track, errors = self.track, {}
        lengths = {OURS: 1.0, **({EARLIER: 1.0} if self.other_checkout else {}), RECIPE: track.recipe_length}
        names = [name for name in lengths if not only or any(word in name for word in only)]
        for seed in range(seeds):
            for name in (name for name in names if name not in errors):
                done = self.results.get(name, [])
                tokens = done[-1].tokens if done else track.tokens * lengths[name]
                train = partial(self._train, name, seed)
                try:
                    result = run_to(target, tokens, train) if target else train(round(tokens))
                except RunError as error:
                    self.say(str(error))
                    errors[name] = {"error": str(error), "out_of_time": isinstance(error, OutOfTime)}
                    continue
                target, self.results[name] = result.loss, [*done, result]
        table = errors | {name: _spreads(results) for name, results in self.results.items()}
        seconds = {name: statistics.mean(one.seconds for one in results) for name, results in self.results.items()}
        ratios = {f"sooner than {name}": seconds[name] / seconds[OURS] for name in seconds if name != OURS in seconds}
        return {"loss": target, "contenders": table, "ratios": ratios}

    def _train(self, name: str, seed: int, tokens: int) -> TrackRun:
        runner = self.runner
        out = runner.scratch / str(time.monotonic_ns())
        flags = ["--tokens", str(tokens), "--seed", str(seed), "--out", str(out), "--precision", runner.precision]
        flags += self._recipe_flags() if name == RECIPE else []
        began = time.monotonic()
        command = [sys.executable, "-m", "minimind_ds", "train", *runner.workload.train_flags, *flags]
        runner.execute(command, Contender(name), self.other_checkout if name == EARLIER else None)
        steps, shape = read_lines(out / METRICS), runner.workload.shape
        result = TrackRun(
            loss=steps[-1]["valid_loss"],
            tokens=sum(step["tokens"] for step in steps),
            seconds=sum(map(step_seconds, steps)),
            flops=sum(step["tokens"] * shape.flops_per_token(step["context"]) for step in steps),
            wall_seconds=time.monotonic() - began,
        )
        self.say(f"{name}, seed {seed}: loss {result.loss:.3f} after {tokens:,} tokens and {result.seconds:.1f} s")
        return result

    def _recipe_flags(self) -> list[str]:
        """Returns MiniMind's optimizer and schedule, for our packed rows and kernels.

        So its padding is not counted against it.
        """
        adamw = {"lr": self.track.recipe_lr, "betas": [0.9, 0.999], "weight_decay": 0.01}
        config = {
            "train_batch_size": self.track.recipe_rows,
            "gradient_clipping": 1.0,
            "optimizer": {"type": "AdamW", "params": adamw},
            "scheduler": {"type": "WarmupCosineLR", "params": {"warmup_num_steps": 0, "cos_min_ratio": 0.1}},
            "zero_optimization": {"stage": 2},
        }
        write_json(path := self.runner.scratch / "recipe.json", config)
        return ["--deepspeed-config", str(path), "--dropout", "0"]


def _spreads(results: list[TrackRun]) -> dict[str, Any]:
    by_figure = dict(zip(TrackRun._fields, zip(*results, strict=True), strict=True))
    return {"seeds": len(results)} | {
        name: {"mean": statistics.mean(values), "least": min(values), "most": max(values)}
        for name, values in by_figure.items()
        if name != "loss"
    }
