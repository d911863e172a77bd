"""Training as one call, for the command line and for Python alike."""

from __future__ import annotations

from typing import TYPE_CHECKING

from minimind_ds.config.settings import TrainSettings
from minimind_ds.runtime.signals import StopRequest

if TYPE_CHECKING:
    from minimind_ds.train.run import RunResult


def run_training(settings: TrainSettings) -> RunResult:
    """Start or resume the run in `settings.out`. Under a launcher, call it on every rank.

    The result has `status` ("finished", "stopped" or "paused"), `step` and `out`. Failures raise `MinimindError`.
    """
    with StopRequest(settings.time_limit) as stop:
        # Importing takes seconds, and a signal meanwhile should pause the run like any other.
        from minimind_ds.runtime.cluster import join
        from minimind_ds.tools.report import leave_report
        from minimind_ds.train.run import Run

        with join(stop) as cluster:
            run = Run(settings, cluster, stop)
            try:
                return run.execute()
            finally:
                if run.has_trained and cluster.is_leader:
                    leave_report(settings.out, run.console.warn)
