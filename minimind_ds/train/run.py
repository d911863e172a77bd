"""A run from start to end: claim the folder, resolve the job, build the engine, loop, record how it ended."""

from __future__ import annotations

import time
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from minimind_ds.config import engine_config
from minimind_ds.config.deepspeed_file import DeepSpeedFile
from minimind_ds.config.lint import load_checked
from minimind_ds.config.settings import TrainSettings
from minimind_ds.data.cache import Cache
from minimind_ds.errors import InputError, Paused, RankError
from minimind_ds.train import overview, trackers
from minimind_ds.train.checkpoint import Checkpoint, Checkpoints
from minimind_ds.train.cluster import Cluster
from minimind_ds.train.console import Console, deepspeed_log
from minimind_ds.train.device import is_out_of_memory
from minimind_ds.train.engine import Engine
from minimind_ds.train.job import Job, continued_state, resolve_job
from minimind_ds.train.journal import Journal
from minimind_ds.train.loop import Ending, Loop
from minimind_ds.train.memory import NOTHING_LEFT
from minimind_ds.train.run_folder import RunFolder
from minimind_ds.train.saving import Saver
from minimind_ds.train.signals import StopRequest
from minimind_ds.train.state import RunState
from minimind_ds.train.step import Stepper
from minimind_ds.train.warm_up import muon_dtype, ready_model


@dataclass(frozen=True)
class RunResult:
    """How a call of `train` ended. `paused` (a signal or the time limit) and `stopped` (`stop_after`) can resume."""

    status: Ending
    step: int
    out: Path


class Run:
    def __init__(self, settings: TrainSettings, cluster: Cluster, stop: StopRequest) -> None:
        self.settings, self.cluster, self.stop = settings, cluster, stop
        self.console = Console(speaks=cluster.is_leader)
        self.folder: RunFolder | None = None
        self.has_trained = False
        self._cleanup = ExitStack()
        self._early_warnings: list[str] = []
        self.console.on_warning = self._early_warnings.append

    def execute(self) -> RunResult:
        with self._cleanup:
            file = self.cluster.together(self._read_config)
            resumed = self.cluster.from_leader(self._claim_folder)
            cache = Cache(self.settings, self.console.say, self.stop.raise_if_requested)
            try:
                job = resolve_job(self.settings, file, resumed, self.cluster, cache, self.console)
                return self._nothing_to_do(job, resumed) or self._train(job, resumed)
            except Paused as pause:
                self._set_status("paused", str(pause))
                self.console.say(str(pause))
                return RunResult("paused", resumed.state.step if resumed else 0, self.settings.out)

    def _read_config(self) -> DeepSpeedFile:
        file, findings = load_checked(self.settings.deepspeed_config)
        for finding in findings:
            if finding.level == "warning":
                self.console.warn(f"{file.path}: {finding.message}")
            else:
                self.console.say(f"note: {finding.message}")
        return file

    def _claim_folder(self) -> Checkpoint | None:
        out = self.settings.out
        trackers.require_installed(self.settings.report_to)
        if self.settings.resume == "require" and not any(out.glob("checkpoints/step-*")):
            raise InputError(f"--resume require, but {out} holds no checkpoint")
        self.folder = self._cleanup.enter_context(closing(RunFolder(out)))
        resumed = Checkpoints(out, self.console.warn).newest()
        if resumed is None and (out / "model").is_dir():
            raise InputError(
                f"{out} holds a trained model but no checkpoint to go on from. "
                f"Choose another --out, and pass --init-from {out} to start from that model."
            )
        return resumed

    def _nothing_to_do(self, job: Job, resumed: Checkpoint | None) -> RunResult | None:
        if resumed is None:
            return None
        state, out = resumed.state, self.settings.out
        is_written = self.cluster.from_leader(
            lambda: (
                self.folder is not None and self.folder.info.get("status") == "finished" and (out / "model").is_dir()
            )
        )
        if job.is_over(state) and is_written:
            self.console.say(
                f"{out} is already finished, at step {state.step}. More --steps, --epochs or --tokens train on."
            )
            if changes := job.recipe.changes_from(state.recipe):
                self.console.warn(
                    f"{'; '.join(changes)} has no effect on a finished run. A new run needs another --out."
                )
            return RunResult("finished", state.step, out)
        if not job.is_over(state) and state.step >= (self.settings.stop_after or float("inf")):
            self.console.say(f"{out} is already at step {state.step}. Raise or drop --stop-after to train on.")
            return RunResult("stopped", state.step, out)
        return None

    def _train(self, job: Job, resumed: Checkpoint | None) -> RunResult:
        out = self.settings.out
        if self.cluster.heartbeat:
            self.cluster.heartbeat.on_loss = lambda message: self._set_status("failed", message)
        loop = None
        try:
            loop = self._build_loop(job, resumed)
            self.has_trained = True
            ending = loop.run()
        except Paused:
            raise
        except Exception as error:
            explained = None
            if isinstance(error, OSError):
                explained = f"cannot write {error.filename or out}: {error.strerror}"
            elif is_out_of_memory(error):
                advice = loop.stepper.memory.advice(job.tokens_per_step) if loop else NOTHING_LEFT
                explained = f"rank {self.cluster.rank} ran out of memory; any checkpoint is intact. {advice}"
            self._set_status("failed", explained or str(error))
            if explained:
                raise RankError(explained) from None
            raise
        step = loop.state.step
        reason = next(filter(None, self.cluster.gather(self.stop.reason)), None)
        message = {
            "finished": f"finished at step {step}; the model is in {out / 'model'}",
            "stopped": f"saved and stopped at step {step}; run again without --stop-after to go on",
            "paused": f"saved and paused at step {step} by {reason}; the same command resumes",
        }[ending if step else "paused"]
        loop.journal.close()
        loop.journal.announce(ending, message if step else f"paused by {reason} before the first step")
        self._set_status(ending, message, loop.state)
        return RunResult(ending, step, out)

    def _build_loop(self, job: Job, resumed: Checkpoint | None) -> Loop:
        cluster, console = self.cluster, self.console
        self._set_status("running", "")
        state, changes = continued_state(job, resumed.state) if resumed else (job.new_state(), [])
        journal = self._cleanup.enter_context(closing(Journal(job, cluster, self.folder, console)))
        journal.step = state.step
        console.on_warning = lambda message: journal.event("warning", message)
        for message in self._early_warnings:
            console.on_warning(message)
        self._cleanup.enter_context(deepspeed_log(self.settings.out / "logs" / f"rank-{cluster.rank}.log", console))
        torch.manual_seed(job.sampler.seed)
        started = time.monotonic()
        memory = ready_model(job, cluster, console, self.stop)
        warm_up_seconds = round(time.monotonic() - started, 1)
        parameters = job.origin.shape.parameters
        config = engine_config.build(job.file, memory.size, job.precision, job.recipe.gradient_clipping, parameters)
        engine = Engine(
            memory.model, config, job.recipe, job.precision, cluster, muon_dtype(job, cluster.device, console)
        )
        self._cleanup.callback(engine.close)
        saver = Saver(job, engine, console, journal.flush)
        saver.load(resumed)
        for topic, line in overview.summary(job, memory, cluster).items():
            console.say(f"{topic:<7} {line}")
        for warning in overview.warnings(job, memory):
            console.warn(warning)
        if resumed:
            journal.announce("resume", f"resuming from step {state.step}")
        if changes:
            journal.announce("change", f"changed since the checkpoint: {'; '.join(changes)}")
        if self.folder:
            timing = {"warm_up_seconds": warm_up_seconds, "ready_at": round(time.time(), 1)}
            self.folder.update(**overview.resolved(job, memory, cluster, config), **timing)
        journal.continue_from(state.step)
        return Loop(job, state, Stepper(engine, memory, job.data.train, self.stop), saver, journal)

    def _set_status(self, status: str, message: str, state: RunState | None = None) -> None:
        reached = (
            state.model_dump(include={"step", "tokens", "best_step", "best_valid_loss", "target_step"}) if state else {}
        )
        if self.folder:
            with suppress(OSError):  # a full disk must not hide how the run ended
                self.folder.update(status=status, message=message, **reached)
