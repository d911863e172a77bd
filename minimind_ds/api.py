"""Training as one call, for the command line and for Python alike."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from minimind_ds.config.settings import TrainSettings
from minimind_ds.runtime import launch_env
from minimind_ds.runtime.signals import StopRequest

if TYPE_CHECKING:
    from minimind_ds.objectives.objective import Objective
    from minimind_ds.train.run import RunResult


def _check_first_record(settings: TrainSettings) -> None:
    """Data with the wrong fields is refused before the seconds that importing torch takes."""
    from minimind_ds.data.read.corpus import Corpus

    is_alone = not launch_env.under_launcher()  # else the ranks must meet first, to fail together
    is_raw = not any(Path(name).expanduser().joinpath("store.json").exists() for name in settings.data)
    # A resumed run may read by an earlier reader's rules.
    if is_alone and is_raw and not any(settings.out.glob("checkpoints/step-*")):
        Corpus(settings.data, settings, as_prompts=bool(settings.reward)).check_first_record()


def run_training(settings: TrainSettings, objective: Objective | None = None) -> RunResult:
    """Start or resume the run in `settings.out`. Under a launcher, call it on every rank.

    `objective` takes the place of the one that the settings and the data would choose.
    The result has `status` ("finished", "stopped" or "paused"), `step` and `out`. Failures raise `MinimindError`.
    """
    with StopRequest(settings.time_limit) as stop:
        _check_first_record(settings)
        # Importing takes seconds, and a signal meanwhile should pause the run like any other.
        from minimind_ds.runtime.cluster import join
        from minimind_ds.tools.report import leave_report
        from minimind_ds.train.run import Run

        with join(stop) as cluster:
            run = Run(settings, cluster, stop, objective)
            try:
                return run.execute()
            finally:
                if run.has_trained and cluster.is_leader:
                    leave_report(settings.out, run.console.warn)
