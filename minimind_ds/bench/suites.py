"""Run the suites, and work out the ratios."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from minimind_ds.bench import contenders
from minimind_ds.bench.contenders import OURS, OURS_MUON, RECIPE, TRAINER, Contender
from minimind_ds.bench.hosts import two_hosts
from minimind_ds.bench.runner import OutOfTime, Runner, Trial, step_seconds, summarise
from minimind_ds.bench.scaling import Scaling
from minimind_ds.bench.workload import STAGES, matmul_flops, prepare_stage
from minimind_ds.config.batch import ceil_div
from minimind_ds.config.precision import Precision
from minimind_ds.config.settings import PrecisionFlag
from minimind_ds.data.store.cache import Cache
from minimind_ds.errors import RunError
from minimind_ds.runs.memory_estimate import saved_bytes
from minimind_ds.runtime import device as devices
from minimind_ds.runtime.cards import find_card

EVALUATIONS = 16
Table = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Bench:
    """Each suite is a method, which returns its part of bench.json."""

    runner: Runner
    device: torch.device
    precision: Precision
    micro_batch_sizes: Sequence[int]
    steps: int
    warm_up_steps: int
    repeats: int
    only: Sequence[str]
    say: Callable[[str], None]

    def _chosen(self, everyone: list[Contender]) -> list[Contender]:
        return [c for c in everyone if not self.only or any(word in c.name for word in self.only)]

    def _table(
        self, everyone: list[Contender], sizes: Sequence[int], after_trial: Callable[[], None] = lambda: None
    ) -> Table:
        """The first round tries every micro-batch size, and later rounds repeat each contender's best."""
        trials: dict[str, tuple[int, list[Trial]]] = {}
        table: Table = {}
        for round_number, contender in itertools.product(range(self.repeats), self._chosen(everyone)):
            name = contender.name
            untried = [contender.micro_batch_size] if contender.micro_batch_size else sizes
            for size in untried if round_number == 0 else [trials[name][0]] if name in trials else []:
                try:
                    trial = self.runner.run(contender, size, self.warm_up_steps + self.steps)
                except RunError as error:
                    self.say(str(error))
                    table.setdefault(name, {"error": str(error), "out_of_time": isinstance(error, OutOfTime)})
                    continue
                after_trial()
                rate = summarise([trial], self.warm_up_steps)["tokens_per_second"]
                self.say(f"{name}, micro-batch {size}: {rate:,.0f} tokens/s")
                if round_number:
                    trials[name][1].append(trial)
                elif name not in trials or rate > table[name]["tokens_per_second"]:
                    trials[name] = (size, [trial])
                table[name] = {"micro_batch_size": trials[name][0], **summarise(trials[name][1], self.warm_up_steps)}
        return table

    def speed(self) -> dict[str, Any]:
        """Tokens a second, against the peers and the device's ceiling."""
        workload = self.runner.workload
        steps = workload.first_steps(self.warm_up_steps + self.steps, self.runner.rows_per_step)
        per_token = workload.shape.flops_per_token(statistics.mean(step.context for step in steps))
        everyone, samples = contenders.speed(self.runner.peers is not None), []

        def measure_ceiling() -> None:
            # It takes turns with the contenders, since a shared machine's speed drifts.
            samples.append(matmul_flops(self.device, devices.DTYPES[self.precision]))

        measure_ceiling()
        table = self._table(everyone, self.micro_batch_sizes, measure_ceiling)
        flops = statistics.median(samples)
        card = find_card(devices.name(self.device)) if self.device.type == "cuda" and self.precision != "fp32" else None
        rates = {name: row["tokens_per_second"] for name, row in table.items() if "error" not in row}
        rivals = {
            "share of the ceiling": flops / per_token,
            "share of the card's 16-bit peak": card.peak_tflops * 1e12 / per_token if card else None,
            "over the best peer": max((rates.get(c.name, 0) for c in everyone if c.peer_script), default=None),
            "over the best Trainer": max((rate for name, rate in rates.items() if TRAINER in name), default=None),
            "over the MiniMind recipe, eager": rates.get(RECIPE),
        }
        ratios = {name: rates[OURS] / rate for name, rate in rivals.items() if rate and OURS in rates}
        ceiling = {"matmul_flops": flops, "matmul_flops_samples": samples, "flops_per_token": per_token}
        return {"table": table, **ceiling, "ratios": ratios}

    def techniques(self) -> dict[str, Any]:
        """What each technique buys."""
        two_ranks = self.device.type == "cpu" or len(self.runner.gpus) > 1
        table = self._table(contenders.techniques(self.precision != "fp32", two_ranks), self.micro_batch_sizes[:1])
        workload = self.runner.workload
        wide, mixed = (
            saved_bytes(workload.shape, self.micro_batch_sizes[0], workload.max_seq_len, self.device, dtype)
            for dtype in (torch.float32, torch.bfloat16)
        )
        ratios = {"activations, bf16 over fp32": mixed / wide}
        ratios |= _ratio(
            "packed over padded, not compiled", table, "default", "padded, not compiled", "tokens_per_second"
        )
        return {"table": table, "activation_bytes": {"fp32": wide, "bf16": mixed}, "ratios": ratios}

    def stages(self, cache: Cache) -> dict[str, Any]:
        """Reply tokens a second in DPO, GRPO and LoRA, beside TRL. On the same pairs, that ratio is also the pairs'."""
        table: Table = {}
        ratios: dict[str, float] = {}
        for stage in STAGES:
            ours, *peers = everyone = contenders.stage(stage, self.runner.peers is not None)
            if not self._chosen(everyone):
                continue
            runner = replace(self.runner, workload=prepare_stage(stage, self.runner.workload, cache))
            table |= replace(self, runner=runner)._table(everyone, self.micro_batch_sizes)
            rates = {peer.name: table.get(peer.name, {}).get("tokens_per_second", 0) for peer in peers}
            best = max(rates, key=rates.__getitem__, default="")
            ratios |= _ratio(f"{stage}, over the best TRL", table, ours.name, best, "tokens_per_second")
            ratios |= _ratio(f"{stage}, memory over that TRL's", table, ours.name, best, "memory_bytes")
        return {"table": table, "ratios": ratios}

    def accumulation(self) -> dict[str, Any]:
        """Memory and losses of one step, split in several ways."""
        table = self._table(contenders.accumulation(), [])
        ratios = _ratio("memory, 4 x 8 over 32 x 1", table, "4 rows x 8", "32 rows x 1", "memory_bytes")
        by_step = zip(*(row["losses"] for row in table.values() if "error" not in row), strict=True)
        loss_gap = max((max(losses) - min(losses) for losses in by_step), default=0.0)
        return {"table": table, "loss_gap": loss_gap, "ratios": ratios}

    def convergence(self, tokens: int) -> dict[str, Any]:
        """Validation loss against tokens and time."""
        steps = ceil_div(tokens, self.runner.rows_per_step * self.runner.workload.max_seq_len)
        baseline, *others = contenders.convergence(self.runner.peers is not None)
        curves = {}
        for contender in (baseline, *self._chosen(others)):
            self.say(f"{contender.name}: {steps} steps")
            try:
                trial = self.runner.run(contender, self.micro_batch_sizes[0], steps, max(1, steps // EVALUATIONS))
            except OutOfTime as error:
                self.say(str(error))
                break
            curves[contender.name] = curve(trial.steps)
        return compare_curves(curves) if curves else {"ratios": {}}

    def scaling(self, tokens: int, precision: PrecisionFlag) -> dict[str, Any]:
        """The time to a loss on one host and on two. Only the length and the step are stated."""
        workload = self.runner.workload
        flags = [*workload.train_flags, "--tokens", str(tokens), "--precision", precision]
        flags += ["--tokens-per-step", str(self.runner.rows_per_step * workload.max_seq_len)]
        with two_hosts() as hosts:
            return Scaling(self.runner, hosts, flags, self.only, self.say).run(seeds=self.repeats)


def _ratio(label: str, table: Table, above: str, below: str, key: str) -> dict[str, float]:
    values = [table.get(name, {}).get(key) for name in (above, below)]
    return {label: values[0] / values[1]} if values[0] and values[1] else {}


def curve(steps: list[dict[str, Any]]) -> list[dict[str, float]]:
    """Validation loss against tokens and training time, which leaves out start-up and evaluation."""
    tokens, seconds = (
        itertools.accumulate(step["tokens"] for step in steps),
        itertools.accumulate(map(step_seconds, steps)),
    )
    return [
        {"tokens": count, "seconds": elapsed, "valid_loss": step["valid_loss"]}
        for step, count, elapsed in zip(steps, tokens, seconds, strict=True)
        if step.get("valid_loss") is not None
    ]


def compare_curves(curves: dict[str, list[dict[str, float]]]) -> dict[str, Any]:
    """How much sooner each run is first seen at the loss that the baseline, the first curve, ends at."""
    end, ratios = next(iter(curves.values()))[-1], {}
    for name in (OURS, OURS_MUON):
        if reached := next((point for point in curves.get(name, []) if point["valid_loss"] <= end["valid_loss"]), None):
            ratios[f"sooner to the baseline's loss: {name}"] = end["seconds"] / reached["seconds"]
    return {"curves": curves, "ratios": ratios}
