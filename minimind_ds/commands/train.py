from __future__ import annotations

from minimind_ds.api import run_training
from minimind_ds.config.settings import TrainSettings
from minimind_ds.errors import Paused

Flags = TrainSettings


def run(flags: TrainSettings) -> int:
    return Paused.exit_status if run_training(flags).status == "paused" else 0
