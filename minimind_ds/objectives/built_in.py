"""The objectives that flags and data can choose."""

from __future__ import annotations

from minimind_ds.objectives.distillation import Distillation
from minimind_ds.objectives.next_token import NextToken
from minimind_ds.objectives.objective import Objective
from minimind_ds.objectives.on_policy import OnPolicyDistillation
from minimind_ds.objectives.preference import DPO
from minimind_ds.objectives.reinforcement import GRPO
from minimind_ds.objectives.replay import Replay

# Each is a dataclass whose fields are flags. A flag that has no default chooses its objective. Else a run gets the
# first that takes its kind of data.
BUILT_IN: tuple[type[Objective], ...] = (
    GRPO,
    Distillation,
    OnPolicyDistillation,
    DPO,
    Replay,
    NextToken,
)
BY_NAME = {objective.name: objective for objective in BUILT_IN}
