"""The objectives that flags and data can choose."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import fields
from typing import Any

from minimind_ds.config.kinds import Kind
from minimind_ds.objectives.distillation import Distillation
from minimind_ds.objectives.next_token import NextToken
from minimind_ds.objectives.objective import Objective
from minimind_ds.objectives.on_policy import OnPolicyDistillation
from minimind_ds.objectives.preference import DPO
from minimind_ds.objectives.reinforcement import GRPO
from minimind_ds.objectives.replay import Replay

# Each is a dataclass whose fields are flags.
BUILT_IN: tuple[type[Objective], ...] = (GRPO, Distillation, OnPolicyDistillation, DPO, Replay, NextToken)
BY_NAME = {objective.name: objective for objective in BUILT_IN}


def objective_for(kind: Kind, flags: Collection[str] = ()) -> type[Objective]:
    """Returns what a run trains by, given its kind of data and the names of the flags that it was given."""
    if "teacher" in flags:
        return OnPolicyDistillation if kind == "prompts" else Distillation
    if "reward" in flags:
        return GRPO
    if "replay_weight" in flags:
        return Replay
    return DPO if kind == "pairs" else NextToken


def flags_of(objective: type[Objective]) -> list[str]:
    return [flag.name for flag in fields(objective)]  # type: ignore[arg-type]


def with_options(objective: type[Objective], values: Mapping[str, Any]) -> Objective:
    """Returns the objective, with those of the `values` that are its flags."""
    return objective(**{name: values[name] for name in flags_of(objective) if name in values})
