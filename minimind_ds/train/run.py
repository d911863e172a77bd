"""A run from start to end: claim the folder, specify the run, build the loop, run it, record how it ended."""

from __future__ import annotations

import errno
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from minimind_ds.buckets.address import Address
from minimind_ds.data.sample.sampler import RowOrder
from minimind_ds.data.store.cache import Cache
from minimind_ds.errors import BadWeights, InputError, Paused, RankError
from minimind_ds.objectives.objective import Objective
from minimind_ds.privacy import as_private_as, keep_private
from minimind_ds.run_files import METRICS, RUN, as_columns, each_record, series
from minimind_ds.runs.checkpoint import Checkpoint
from minimind_ds.runs.inputs import lasting_name
from minimind_ds.runs.merge import Invocation, Stated, merge, records_in_checkpoint, records_of
from minimind_ds.runs.spec import RunSpec, specify_run
from minimind_ds.runs.state import RunState
from minimind_ds.runtime.cluster import Cluster, link_failure
from minimind_ds.runtime.device import is_out_of_memory
from minimind_ds.runtime.signals import StopRequest
from minimind_ds.terminal import masked
from minimind_ds.train.assembly import Assembly
from minimind_ds.train.checkpoint.branch import copy_curves, open_branch_point
from minimind_ds.train.checkpoint.bucket_run import BucketRun
from minimind_ds.train.checkpoint.folders import Checkpoints
from minimind_ds.train.evaluator import Outcome
from minimind_ds.train.guards.verdict import ModelGotWorse, shortfall
from minimind_ds.train.logs import trackers
from minimind_ds.train.logs.console import Console
from minimind_ds.train.logs.run_folder import RunFolder
from minimind_ds.train.loop import Ending, Loop
from minimind_ds.train.memory import NOTHING_LEFT

ROOM_FOR_LOGS_BYTES = 1 << 16
STATE_IN_RUN_JSON = {"step", "tokens", "best_step", "best_valid_loss", "target_step"}


@dataclass(frozen=True)
class RunResult:
    """How a call of `train` ended. `paused` (a signal or the time limit) and `stopped` (`stop_after`) can resume."""

    status: Ending
    step: int
    out: Path | str  # the run folder, or its address in a bucket


def _outcome_in_run_json(outcome: Outcome | None) -> dict[str, Any]:
    return {"start": outcome.start, "end": outcome.end, "outcome": outcome.describe()} if outcome else {}


class Run:
    """One call of `train`, on one rank."""

    def __init__(
        self, call: Invocation, cluster: Cluster, stop: StopRequest, objective: Objective | None = None
    ) -> None:
        self._console = Console(speaks=cluster.is_leader)
        self._call = call
        self._cluster = cluster
        self._stop = stop
        self._own_objective = objective
        self._folder: RunFolder | None = None  # on rank 0
        self._bucket: BucketRun | None = None  # on rank 0, if the run lives in one
        self._checkpoints = Checkpoints(call.out, self._console.warn)
        self._cleanup = ExitStack()
        self._has_trained = False

    def execute(self, afterwards: Callable[[Path, Callable[[str], None]], None] | None = None) -> RunResult:
        """Start or resume the run. Once it has trained, rank 0 calls `afterwards` with its folder and a way to warn."""
        call, cluster, console = self._call, self._cluster, self._console
        with self._cleanup:
            resumed, records = cluster.run_on_leader(self._claim_folder)
            merged = cluster.run_on_all(lambda: merge(call.given, records))
            self._cleanup.enter_context(as_private_as([*merged.settings.inputs(), *filter(None, [call.branch_from])]))
            for finding in merged.findings:
                if finding.level == "warning":
                    console.warn(f"{merged.file.path}: {finding.message}")
                else:
                    console.say(f"note: {finding.message}")

            cache = Cache(merged.settings, console.say, self._stop.raise_if_requested)
            try:
                spec = specify_run(merged, resumed, cluster, cache, self._own_objective)
                if self._folder:
                    keep_private(call.out)
                if spec.job.precision_notice:
                    console.say(f"note: {spec.job.precision_notice}")
                if resumed and call.branch_from:
                    resumed = cluster.run_on_leader(partial(self._branched, resumed, spec))
                if resumed and (result := self._nothing_to_do(spec, resumed.state)):
                    return result
                return self._train(spec, resumed)
            except Paused as pause:
                self._set_status("paused", str(pause))
                console.say(str(pause))
                return RunResult("paused", resumed.state.step if resumed else 0, call.place)
            finally:
                if afterwards and self._has_trained and self._folder:
                    afterwards(call.out, console.warn)

    def _claim_folder(self) -> tuple[Checkpoint | None, list[Stated]]:
        """Lock the run folder, and find the checkpoint to resume from and the settings that the run has recorded."""
        out, init_from = self._call.out, self._call.given.get("init_from")
        place, address = self._call.place, self._call.address
        if init_from and (Address.of(init_from) or Path(init_from).expanduser().resolve()) == (
            address or out.resolve()
        ):
            raise InputError(
                f"--out and --init-from are both {place}, and a run cannot replace the model that it starts from. "
                "Choose another --out or, to resume that run, leave --init-from out."
            )
        if address:
            self._bucket = BucketRun(address, out, self._console, self._stop)
            self._cleanup.enter_context(self._bucket.opened())
            self._checkpoints = Checkpoints(out, self._console.warn, self._bucket.fetch_checkpoint)
        if self._call.resume == "require" and not any(out.glob("checkpoints/step-*")):
            raise InputError(f"--resume require, but {place} holds no checkpoint")
        self._folder = self._cleanup.enter_context(closing(RunFolder(out)))
        resumed = self._checkpoints.to_resume()
        if resumed and shutil.disk_usage(out).free < ROOM_FOR_LOGS_BYTES:
            self._console.warn(f"the disk of {out} is full: removing all checkpoints but the newest and the best")
            self._checkpoints.make_room()
        if resumed is None and (out / "model").is_dir():
            raise InputError(
                f"{place} holds a trained model but no checkpoint to go on from. "
                f"Choose another --out, and pass --init-from {place} to start from that model."
            )
        if branch_from := self._call.branch_from:
            if resumed is None:
                trunk = open_branch_point(branch_from)
                return trunk, records_in_checkpoint(trunk.state.config)
            if self._folder.info.get("branched_from") != lasting_name(branch_from):
                raise InputError(
                    f"{place} holds a run that did not branch from {branch_from}. Choose another --out or, to resume "
                    "that run, leave --branch-from out."
                )
        if address and not (out / RUN).is_file() and not self._call.given.get("data"):
            raise InputError(f"--data is required, since {address} holds no run to resume")
        return resumed, records_of(out, resumed.state.config if resumed else None, self._call.given)

    def _branched(self, resumed: Checkpoint, spec: RunSpec) -> Checkpoint:
        """Returns the run's own copy of its trunk's checkpoint. It is made only now, so a refusal leaves nothing."""
        assert self._folder is not None and self._call.branch_from
        if resumed.run == self._call.out:
            return resumed
        self._require_room_to_end(spec, resumed.state)
        # The copy has the trunk's config, so a resume must find the branch's own from now on.
        record = {"config": spec.config.model_dump(mode="json"), "settings": spec.config.flat()}
        self._folder.update(branched_from=lasting_name(self._call.branch_from), **record)
        copy_curves(resumed, self._call.out)
        return self._checkpoints.adopt(resumed)

    def _require_room_to_end(self, spec: RunSpec, saved: RunState) -> None:
        schedule = spec.job.schedule
        if schedule.is_over(saved) and schedule.would_end_badly_at(saved) and spec.config.recipe != saved.config.recipe:
            raise InputError(
                f"{self._call.place} is at step {saved.step}, at or past the length that is now asked for, so it would "
                f"end at a high learning rate. To end early, give a length a little beyond that, such as --steps "
                f"{saved.step + max(1, saved.step // 4)}: it then falls over the steps that are left."
            )

    def _nothing_to_do(self, spec: RunSpec, saved: RunState) -> RunResult | None:
        out, stop_after, schedule = self._call.place, self._call.stop_after, spec.job.schedule
        if not schedule.is_over(saved):
            if stop_after is None or saved.step < stop_after:
                return None
            self._console.say(f"{out} is already at step {saved.step}. Raise or drop --stop-after to train on.")
            return RunResult("stopped", saved.step, out)

        now, then = spec.config, saved.config
        if not self._cluster.run_on_leader(self._has_final_model):
            self._require_room_to_end(spec, saved)
            return None
        # After an upgrade, the same flags may give another validation set.
        changes = saved.describe_changes(now) if now.reader_version == then.reader_version else now.recipe_changes(then)
        if changes:
            raise InputError(
                f"{out} is already finished, so this change would have no effect: {'; '.join(changes)}. For a new run, "
                "choose another --out. To train on, give more --steps, --epochs or --tokens."
            )
        self._await_uploads()
        self._console.say(
            f"{out} is already finished, at step {saved.step}. More --steps, --epochs or --tokens train on."
        )
        return RunResult("finished", saved.step, out)

    def _has_final_model(self) -> bool:
        assert self._folder is not None
        return self._folder.info.get("status") == "finished" and (self._call.out / "model").is_dir()

    def _train(self, spec: RunSpec, resumed: Checkpoint | None) -> RunResult:
        self._cluster.run_on_leader(lambda: trackers.require_installed(spec.config.settings.report_to))
        if self._cluster.heartbeat:
            self._cluster.heartbeat.on_loss = lambda message: self._set_status("failed", message, sound_weights=True)
        objective = spec.begin_objective(self._cluster, lambda: self._stop.reason, self._console.warn)
        self._cleanup.callback(objective.close)
        assembly = Assembly(
            spec,
            self._call,
            self._cluster,
            self._stop,
            self._console,
            self._folder,
            self._cleanup,
            objective,
            self._checkpoints,
        )
        loop = None
        try:
            self._set_status("running", "", worse=False, shortfall=None, sound_weights=None, fallbacks=[])
            loop = assembly.build_loop(resumed)
            self._has_trained = True
            ending = loop.run()
        except Paused:
            raise
        except Exception as error:
            advice = assembly.memory.advice(spec.config.tokens_per_step) if self._has_trained else NOTHING_LEFT
            explanation = self._explain(error, advice)
            outcome = loop.evaluator.outcome(loop.state) if loop else None
            blame = {"worse": isinstance(error, ModelGotWorse), "sound_weights": not isinstance(error, BadWeights)}
            self._set_status("failed", explanation or str(error), **blame, **_outcome_in_run_json(outcome))
            if explanation:
                raise RankError(explanation) from None
            raise
        assembly.logger.close()
        return self._end(ending, loop, spec)

    def _explain(self, error: Exception, memory_advice: str) -> str | None:
        """Our own words for the failures that are the machine's, and no bug."""
        if isinstance(error, OSError) and error.strerror:
            verb = "write" if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG) else "access"
            return f"cannot {verb} {error.filename or self._call.out}: {error.strerror}"
        if is_out_of_memory(error):
            return f"rank {self._cluster.rank} ran out of memory; any checkpoint is intact. {memory_advice}"
        return link_failure(error, self._cluster.rank)

    def _end(self, ending: Ending, loop: Loop, spec: RunSpec) -> RunResult:
        out, state, verdict = self._call.out, loop.state, loop.verdict
        reason = next(filter(None, self._cluster.gather(self._stop.reason)), None)
        reached = state.model_dump(include=STATE_IN_RUN_JSON)
        warning = None
        if verdict:
            lines = [f"finished at step {state.step}; the model is in {self._call.place}/model", *verdict.lines]
            message = "\n".join([*lines, *_left_out(state, spec.sampler)])
            too_little = None
            if verdict.outcome and verdict.step == state.step and self._folder and not spec.data.labelled_rows:
                losses = series(as_columns(each_record(out / METRICS)), "loss")
                too_little = shortfall(verdict.outcome, losses, state.config.recipe.lr)
            warning = verdict.warning or too_little
            reached |= {"model_step": verdict.step, "worse": verdict.is_worse, "shortfall": too_little}
        elif state.step == 0:
            message = f"paused by {reason} before the first step"
        elif ending == "paused":
            message = f"saved and paused at step {state.step} by {reason}; the same command resumes"
        else:
            message = f"saved and stopped at step {state.step}; run again without --stop-after to go on"
        outcome = verdict.outcome if verdict else loop.evaluator.outcome(state)
        self._set_status(ending, message, **reached, **_outcome_in_run_json(outcome))
        # The last line says that the run is saved, so it waits until that is true.
        self._await_uploads()
        loop.logger.announce(ending, message)
        if warning:
            loop.logger.warn(warning)
        return RunResult(ending, state.step, self._call.place)

    def _await_uploads(self) -> None:
        self._cluster.run_on_leader(self._bucket.upload_all if self._bucket else lambda: None)

    def _set_status(self, status: str, message: str, **reached: Any) -> None:
        if self._folder:
            with suppress(OSError):  # a full disk must not hide how the run ended
                self._folder.update(status=status, message=masked(message), **reached)


def _left_out(state: RunState, sampler: RowOrder) -> Iterator[str]:
    """The data that a finished run has met, and has not learnt from."""
    if ranges := state.guard.passed_over:
        targets = sum(sampler.step(start, sys.maxsize, end).targets for start, end in ranges)
        yield f"rollbacks passed over the data of {len(ranges):,} steps: {targets:,} tokens were not trained on"
    if skipped := state.step - state.updates:
        yield f"{skipped:,} steps changed no weight, because their gradients were not finite"
