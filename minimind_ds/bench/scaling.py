"""The scaling suite: the time to a loss on one host and on two, over links of several speeds.

A link is set to be to these hosts what Ethernet is to two RTX 3090s. In the 0.2 s of such a card's step, 1 Gbit carries
about one byte for each parameter of the 26M model. So here it carries one in the time of one host's step.
"""

from __future__ import annotations

import json
import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from minimind_ds.bench.contenders import Contender, scaling_peers
from minimind_ds.bench.hosts import Hosts
from minimind_ds.bench.runner import Runner, step_seconds
from minimind_ds.bench.track import OURS, SLOPE
from minimind_ds.config.units import show_rate
from minimind_ds.run_files import METRICS, read_lines, read_run

LINKS = {"no limit": None, "as 10 Gbit": 10, "as 1 Gbit": 1}  # bytes a parameter, in the time of one host's step
ALONE = "one host"
# A peer's loss does not depend on the link, so only this many of its steps are timed on each, after some that are not.
PEER_STEPS, PEER_WARM_UP_STEPS = 12, 4


class HostsRun(NamedTuple):
    loss: float
    seconds: float  # of its steps
    steps: int
    sent_bytes: float  # in a step
    compression: str = ""

    def seconds_to(self, loss: float) -> float:
        """What a run would take that is longer by as much as its loss is higher."""
        return self.seconds * math.exp((self.loss - loss) / SLOPE)


@dataclass(frozen=True)
class Scaling:
    """The contenders take turns, seed by seed."""

    runner: Runner
    hosts: Hosts
    flags: list[str]  # for `train`
    only: Sequence[str]
    say: Callable[[str], None]

    def run(self, seeds: int) -> dict[str, Any]:
        """Returns the suite's part of bench.json."""
        rows: dict[str, list[tuple[HostsRun, HostsRun]]] = {}  # each with one host's run of the same seed
        for seed in range(seeds):
            alone = self._ours(seed, hosts=1)
            self._note(rows, ALONE, alone, alone)
            rate = self.runner.workload.shape.parameters * alone.steps / alone.seconds
            links = {name: speed and speed * rate for name, speed in LINKS.items()}
            self.say(f"1 Gbit stands for {show_rate(rate)}")
            for link, speed in links.items():
                if self._is_chosen(name := f"{OURS}, {link}"):
                    self.hosts.limit(speed)
                    self._note(rows, name, self._ours(seed, hosts=2), alone)
            for peer in scaling_peers() if self.runner.peers and seed == 0 else []:
                self._race(
                    peer,
                    {link: one for link, one in links.items() if self._is_chosen(f"{peer.name}, {link}")},
                    alone,
                    rows,
                )
        table = {name: _summary(runs) for name, runs in rows.items()}
        ratios = {}
        for link in LINKS:
            gains = {name: row["over_one_host"] for name, row in table.items() if name.endswith(link)}
            if (ours := gains.pop(f"{OURS}, {link}", None)) and gains:
                ratios[f"{link}, sooner than the best peer"] = ours / max(gains.values())
        return {"hosts": table, "ratios": ratios}

    def _is_chosen(self, name: str) -> bool:
        return not self.only or any(word in name for word in self.only)

    def _note(
        self, rows: dict[str, list[tuple[HostsRun, HostsRun]]], name: str, run: HostsRun, alone: HostsRun
    ) -> None:
        rows.setdefault(name, []).append((run, alone))
        self.say(f"{name}: loss {run.loss:.3f} after {run.seconds:.1f} s {run.compression}")

    def _ours(self, seed: int, hosts: int) -> HostsRun:
        out = self.runner.scratch / str(time.monotonic_ns())
        command = [sys.executable, "-m", "minimind_ds", "train", *self.flags, "--seed", str(seed), "--out", str(out)]
        self.runner.execute(self.hosts.job(command, hosts), Contender(OURS))
        steps = read_lines(out / METRICS)
        sent, compression = (
            statistics.mean(step["sent_bytes"] for step in steps),
            read_run(out)["settings"]["compression"],
        )
        return HostsRun(steps[-1]["valid_loss"], sum(map(step_seconds, steps)), len(steps), sent, compression)

    def _race(
        self,
        peer: Contender,
        links: dict[str, float | None],
        alone: HostsRun,
        rows: dict[str, list[tuple[HostsRun, HostsRun]]],
    ) -> None:
        """A peer whose gradient is nearly exact is credited with our own loss. Any other is trained to its end."""
        loss = alone.loss
        if links and peer.is_lossy:
            self.hosts.limit(None)
            loss = self._peer_steps(peer, alone.steps)[-1]["valid_loss"]
        for link, speed in links.items():
            self.hosts.limit(speed)
            steps = self._peer_steps(peer, PEER_WARM_UP_STEPS + PEER_STEPS)[PEER_WARM_UP_STEPS:]
            tokens = alone.steps * self.runner.rows_per_step * self.runner.workload.max_seq_len
            seconds = tokens / statistics.median(step["tokens_per_second"] for step in steps)
            sent = statistics.median(step["sent_bytes"] for step in steps)
            self._note(rows, f"{peer.name}, {link}", HostsRun(loss, seconds, alone.steps, sent), alone)

    def _peer_steps(self, peer: Contender, steps: int) -> list[dict[str, Any]]:
        runner = self.runner
        assert runner.peers and peer.peer_script
        out, documents = (
            runner.scratch / str(time.monotonic_ns()),
            runner.workload.hand_to_peers(steps, runner.rows_per_step),
        )
        flags = ["--workload", str(runner.workload.folder), "--result", str(out), "--steps", str(steps)]
        flags += ["--documents-per-step", str(documents // 2), "--micro-batch-size", str(documents // 2)]
        flags += ["--precision", runner.precision, *peer.flags, "--train-flags", json.dumps(self.flags)]
        runner.execute(self.hosts.job([sys.executable, str(runner.peers / peer.peer_script), *flags]), peer)
        return list(json.loads(out.read_text())["steps"])


def _summary(runs: list[tuple[HostsRun, HostsRun]]) -> dict[str, Any]:
    gains = [alone.seconds / run.seconds_to(alone.loss) for run, alone in runs]
    return {
        "compression": "/".join(dict.fromkeys(run.compression for run, _ in runs)),
        "step_seconds": statistics.mean(run.seconds / run.steps for run, _ in runs),
        "sent_bytes": statistics.mean(run.sent_bytes for run, _ in runs),
        "loss_gaps": [run.loss - alone.loss for run, alone in runs],
        "seconds_to_the_loss": statistics.mean(run.seconds_to(alone.loss) for run, alone in runs),
        "over_one_host": statistics.geometric_mean(gains),
        "over_one_host_by_seed": gains,
    }
