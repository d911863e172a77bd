"""Training as one call, for the command line and for Python alike."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from minimind_ds.config.settings import TrainSettings
from minimind_ds.paths import is_in_bucket
from minimind_ds.runtime import launch_env
from minimind_ds.runtime.signals import StopRequest

if TYPE_CHECKING:
    from minimind_ds.objectives.objective import Objective
    from minimind_ds.runs.merge import Invocation
    from minimind_ds.train.run import RunResult


def _check_new_run(call: Invocation) -> None:
    """Bad flags, and data with the wrong fields, are refused before the seconds that importing torch takes."""
    from minimind_ds.data.read.corpus import Corpus
    from minimind_ds.runs.merge import merge, records_of

    # Ranks must meet first, to fail together. A resumed run has more settings in its checkpoint.
    if launch_env.under_launcher() or call.address or call.branch_from or any(call.out.glob("checkpoints/step-*")):
        return
    settings = merge(call.given, records_of(call.out, None, call.given)).settings
    if not any(is_in_bucket(name) or Path(name, "store.json").expanduser().exists() for name in settings.data):
        as_prompts = settings.samples_replies or bool(
            settings.teacher and Corpus(settings.data, settings).awaits_replies()
        )
        Corpus(settings.data, settings, as_prompts=as_prompts).check_first_record()


def run_training(settings: TrainSettings, objective: Objective | None = None) -> RunResult:
    """Start or resume the run in `settings.out`. Under a launcher, call it on every rank.

    `objective` takes the place of the one that the settings and the data would choose.
    The result has `status` ("finished", "stopped" or "paused"), `step` and `out`. Failures raise `MinimindError`.
    """
    from minimind_ds.runs.merge import Invocation

    call = Invocation.of(settings)
    with StopRequest(call.time_limit) as stop:
        _check_new_run(call)
        # Importing takes seconds, and a signal meanwhile should pause the run like any other.
        from minimind_ds.report.page import leave_report
        from minimind_ds.runtime.cluster import join
        from minimind_ds.train.run import Run

        with join(stop) as cluster:
            return Run(call, cluster, stop, objective).execute(afterwards=leave_report)
