"""A run from start to end: claim the folder, specify the run, build the loop, run it, record how it ended."""

from __future__ import annotations

import errno
import shutil
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minimind_ds.config.deepspeed_file import DeepSpeedFile
from minimind_ds.config.lint import load_checked
from minimind_ds.config.settings import TrainSettings
from minimind_ds.data.store.cache import Cache
from minimind_ds.errors import InputError, Paused, RankError
from minimind_ds.job.checkpoint import Checkpoint
from minimind_ds.job.outcome import Outcome
from minimind_ds.job.schedule import Schedule
from minimind_ds.job.spec import RunSpec, specify_run
from minimind_ds.job.state import RunState
from minimind_ds.model.folder import BEST
from minimind_ds.objectives.objective import Objective
from minimind_ds.run_files import METRICS, WORSE_ADVICE, as_columns, each_record, series
from minimind_ds.runtime.cluster import Cluster
from minimind_ds.runtime.device import is_out_of_memory
from minimind_ds.runtime.signals import StopRequest
from minimind_ds.train.assembly import Assembly
from minimind_ds.train.checkpoint.folders import Checkpoints
from minimind_ds.train.logs import trackers
from minimind_ds.train.logs.console import Console
from minimind_ds.train.logs.journal import Journal
from minimind_ds.train.logs.run_folder import RunFolder
from minimind_ds.train.loop import Ending
from minimind_ds.train.memory import NOTHING_LEFT

ROOM_FOR_LOGS_BYTES = 1 << 16
STATE_IN_RUN_JSON = {"step", "tokens", "best_step", "best_valid_loss", "target_step"}


@dataclass(frozen=True)
class RunResult:
    """How a call of `train` ended. `paused` (a signal or the time limit) and `stopped` (`stop_after`) can resume."""

    status: Ending
    step: int
    out: Path


def _outcome_in_run_json(outcome: Outcome | None) -> dict[str, Any]:
    if outcome is None:
        return {}
    return {"start": outcome.start, "end": outcome.end, "worse": outcome.is_worse, "outcome": outcome.describe()}


class Run:
    """One call of `train`, on one rank."""

    def __init__(
        self, settings: TrainSettings, cluster: Cluster, stop: StopRequest, objective: Objective | None = None
    ) -> None:
        self.console = Console(speaks=cluster.is_leader)
        self.has_trained = False
        self._settings = settings
        self._cluster = cluster
        self._stop = stop
        self._own_objective = objective
        self._folder: RunFolder | None = None  # on rank 0
        self._cleanup = ExitStack()

    def execute(self) -> RunResult:
        """Start or resume the run."""
        with self._cleanup:
            file = self._cluster.run_on_all(self._read_config)
            resumed = self._cluster.run_on_leader(self._claim_folder)
            cache = Cache(self._settings, self.console.say, self._stop.raise_if_requested)
            try:
                spec = specify_run(self._settings, file, resumed, self._cluster, cache, self._own_objective)
                if spec.job.precision_notice:
                    self.console.say(f"note: {spec.job.precision_notice}")
                if resumed and (result := self._nothing_to_do(spec.job.schedule, resumed.state)):
                    return result
                return self._train(spec, resumed)
            except Paused as pause:
                self._set_status("paused", str(pause))
                self.console.say(str(pause))
                return RunResult("paused", resumed.state.step if resumed else 0, self._settings.out)

    def _read_config(self) -> DeepSpeedFile:
        file, findings = load_checked(self._settings.deepspeed_config)
        for finding in findings:
            if finding.level == "warning":
                self.console.warn(f"{file.path}: {finding.message}")
            else:
                self.console.say(f"note: {finding.message}")
        return file

    def _claim_folder(self) -> Checkpoint | None:
        """Lock the run folder, and find the checkpoint to resume from."""
        out = self._settings.out
        trackers.require_installed(self._settings.report_to)
        if self._settings.init_from and Path(self._settings.init_from).expanduser().resolve() == out.resolve():
            raise InputError(
                f"--out and --init-from are both {out}, and a run cannot replace the model that it starts from. "
                "Choose another --out or, to resume that run, leave --init-from out."
            )
        if self._settings.resume == "require" and not any(out.glob("checkpoints/step-*")):
            raise InputError(f"--resume require, but {out} holds no checkpoint")
        self._folder = self._cleanup.enter_context(closing(RunFolder(out)))
        checkpoints = Checkpoints(out, self.console.warn)
        resumed = checkpoints.to_resume()
        if resumed and shutil.disk_usage(out).free < ROOM_FOR_LOGS_BYTES:
            self.console.warn(f"the disk of {out} is full: removing all checkpoints but the newest and the best")
            checkpoints.make_room()
        if resumed is None and (out / "model").is_dir():
            raise InputError(
                f"{out} holds a trained model but no checkpoint to go on from. "
                f"Choose another --out, and pass --init-from {out} to start from that model."
            )
        return resumed

    def _nothing_to_do(self, schedule: Schedule, state: RunState) -> RunResult | None:
        out, stop_after = self._settings.out, self._settings.stop_after
        if not schedule.is_over(state):
            if stop_after is None or state.step < stop_after:
                return None
            self.console.say(f"{out} is already at step {state.step}. Raise or drop --stop-after to train on.")
            return RunResult("stopped", state.step, out)
        if not self._cluster.run_on_leader(self._has_final_model):
            if schedule.ends_before(state) and schedule.recipe != state.recipe:
                raise InputError(
                    f"{out} is at step {state.step}, past the length that is now asked for, so it would end at a high "
                    f"learning rate. To end early, give a length a little beyond that, such as --steps "
                    f"{state.step + max(1, state.step // 5)}: it then falls over the steps that are left."
                )
            return None
        self.console.say(
            f"{out} is already finished, at step {state.step}. More --steps, --epochs or --tokens train on."
        )
        if changes := schedule.recipe.changes_from(state.recipe):
            self.console.warn(f"{'; '.join(changes)} has no effect on a finished run. A new run needs another --out.")
        return RunResult("finished", state.step, out)

    def _has_final_model(self) -> bool:
        assert self._folder is not None
        return self._folder.info.get("status") == "finished" and (self._settings.out / "model").is_dir()

    def _train(self, spec: RunSpec, resumed: Checkpoint | None) -> RunResult:
        if self._cluster.heartbeat:
            self._cluster.heartbeat.on_loss = lambda message: self._set_status("failed", message)
        objective = spec.begin_objective(self._cluster, lambda: self._stop.reason, self.console.warn)
        self._cleanup.callback(objective.close)
        assembly = Assembly(spec, self._cluster, self._stop, self.console, self._folder, self._cleanup, objective)
        loop = None
        try:
            self._set_status("running", "", worse=False, shortfall=None)
            loop = assembly.build_loop(resumed)
            self.has_trained = True
            ending = loop.run()
        except Paused:
            raise
        except Exception as error:
            advice = assembly.memory.advice(spec.job.schedule.tokens_per_step) if self.has_trained else NOTHING_LEFT
            explanation = self._explain(error, advice)
            outcome = loop.evaluator.outcome(loop.state) if loop else None
            self._set_status("failed", explanation or str(error), **_outcome_in_run_json(outcome))
            if explanation:
                raise RankError(explanation) from None
            raise
        return self._end(ending, loop.state, loop.evaluator.outcome(loop.state), assembly.journal, objective)

    def _explain(self, error: Exception, memory_advice: str) -> str | None:
        """Our own words for the failures that are the machine's, and no bug."""
        if isinstance(error, OSError) and error.strerror:
            verb = "write" if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG) else "access"
            return f"cannot {verb} {error.filename or self._settings.out}: {error.strerror}"
        if is_out_of_memory(error):
            return f"rank {self._cluster.rank} ran out of memory; any checkpoint is intact. {memory_advice}"
        return None

    def _end(
        self, ending: Ending, state: RunState, outcome: Outcome | None, journal: Journal, objective: Objective
    ) -> RunResult:
        out = self._settings.out
        reason = next(filter(None, self._cluster.gather(self._stop.reason)), None)
        if state.step == 0:
            message = f"paused by {reason} before the first step"
        elif ending == "paused":
            message = f"saved and paused at step {state.step} by {reason}; the same command resumes"
        elif ending == "stopped":
            message = f"saved and stopped at step {state.step}; run again without --stop-after to go on"
        else:
            message = f"finished at step {state.step}; the model is in {out / 'model'}"
            if outcome:
                message += f"\n{outcome.describe()}"
            if state.best_step not in (None, state.step):
                figure = objective.describe_best(state.best_valid_loss or 0.0)
                best = f"step {state.best_step} had the best held-out {figure}"
                message += (
                    f"\n{best if state.best_step else 'no step did better than the start'}: that model is {out / BEST}"
                )
        journal.close()
        journal.announce(ending, message)
        if ending == "finished" and outcome and outcome.is_worse:
            journal.warn(f"the model got worse: {outcome.describe()}. {WORSE_ADVICE}")
        shortfall = None
        if ending == "finished" and outcome and self._folder:
            shortfall = outcome.shortfall(series(as_columns(each_record(out / METRICS)), "loss"), state.recipe.lr)
        if shortfall:
            journal.warn(shortfall)
        reached = state.model_dump(include=STATE_IN_RUN_JSON) | _outcome_in_run_json(outcome)
        self._set_status(ending, message, **reached, shortfall=shortfall)
        return RunResult(ending, state.step, out)

    def _set_status(self, status: str, message: str, **reached: Any) -> None:
        if self._folder:
            with suppress(OSError):  # a full disk must not hide how the run ended
                self._folder.update(status=status, message=message, **reached)
