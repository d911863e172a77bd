"""Train MiniMind-class language models with DeepSpeed. The names in `__all__` are the public API."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from minimind_ds.api import run_training
    from minimind_ds.config.settings import TrainSettings
    from minimind_ds.data.sample.library import Collator, TokenBudgetSampler
    from minimind_ds.errors import MinimindError
    from minimind_ds.objectives.log_probabilities import target_log_probabilities
    from minimind_ds.objectives.objective import Objective, Watch

__version__ = "0.1.0"
__all__ = [
    "Collator",
    "MinimindError",
    "Objective",
    "TokenBudgetSampler",
    "TrainSettings",
    "Watch",
    "run_training",
    "target_log_probabilities",
]

# Loaded on first use, so that `minimind-ds --help` does not wait for torch.
_HOMES = {
    "Collator": "data.sample.library",
    "MinimindError": "errors",
    "Objective": "objectives.objective",
    "Watch": "objectives.objective",
    "target_log_probabilities": "objectives.log_probabilities",
    "TokenBudgetSampler": "data.sample.library",
    "TrainSettings": "config.settings",
    "run_training": "api",
}


def __getattr__(name: str) -> Any:
    if name == "rewards":
        return importlib.import_module(f"{__name__}.rewards")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
