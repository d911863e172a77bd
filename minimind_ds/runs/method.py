"""How a run trains: its objective, and whether through LoRA adapters."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from typing import Any

from minimind_ds.config.kinds import KINDS, Kind
from minimind_ds.config.lora import ATTENTION_PROJECTIONS, PROJECTIONS, Lora
from minimind_ds.config.settings import MethodSettings, flag_name
from minimind_ds.errors import InputError
from minimind_ds.objectives.built_in import BUILT_IN, BY_NAME, flags_of, objective_for, with_options
from minimind_ds.objectives.objective import Objective
from minimind_ds.objectives.preference import DPO


def _given(settings: MethodSettings) -> dict[str, Any]:
    """A replay of weight 0 is none."""
    return {
        name: value for name, value in settings if value not in (None, []) and (name, value) != ("replay_weight", 0)
    }


def _require_usable(own: Objective) -> None:
    name = getattr(own, "name", None)
    if not isinstance(own, Objective) or not isinstance(name, str):
        raise InputError(f"objective= takes an instance of a subclass of Objective that has a name, not {own!r}")
    if BY_NAME.get(name, type(own)) is not type(own):
        raise InputError(f"{name} is the name of a built-in objective. Give {type(own).__name__} a name of its own.")
    try:
        json.dumps(own.options(), allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"the attributes of {name} are its options, which are saved as JSON: {error}. Begin the names of its "
            "other attributes with an underscore."
        ) from None


@dataclass(frozen=True)
class Method:
    """Its `objective` has not begun, and never does: a run trains with a copy."""

    objective: Objective
    lora: Lora | None
    is_the_users: bool = False  # whether the objective was handed to `run_training`

    @classmethod
    def choose(cls, settings: MethodSettings, own: Objective | None = None, on_prompts: bool = False) -> Method:
        """Goes by the flags, since the data is not read yet. So `for_data` must follow."""
        values, lora = _given(settings), None
        if rank := values.get("lora_rank"):
            targets = tuple(name for name in PROJECTIONS if name in values.get("lora_targets", PROJECTIONS))
            lora = Lora(rank, float(values.get("lora_alpha", 2 * rank)), targets, bool(values.get("add_tokens")))
        if own is not None:
            _require_usable(own)
            return cls(own, lora, is_the_users=True)
        # A resumed run of DPO has all its options, and must know by now that it needs its reference.
        likely: Kind = "prompts" if on_prompts else "pairs" if values.keys() & flags_of(DPO) else "text"
        return cls(with_options(objective_for(likely, values), values), lora)

    def for_data(self, kinds: list[Kind], settings: MethodSettings, from_model: bool) -> Method:
        """`from_model` is whether the run starts from trained weights."""
        given = _given(settings)
        objective = self.objective if self.is_the_users else with_options(objective_for(kinds[0], given), given)
        for kind in kinds:
            if kind not in objective.data_kinds:
                raise InputError(f"--data holds {KINDS[kind].description}, and {objective.name} {_takes(objective)}")
        unused = given.keys() - (objective.options() if objective.name in BY_NAME else {})
        for other in BUILT_IN:
            if idle := [name for name in flags_of(other) if name in unused]:
                raise InputError(
                    f"{flag_name(idle[0])} is for {other.name}, which {_takes(other)}, and this run trains by "
                    f"{objective.name} on {KINDS[kinds[0]].description}"
                )
        settled = replace(self, objective=objective)
        settled.require_base(from_model)
        return settled

    def require_base(self, from_model: bool) -> None:
        """Refuse to start from random weights where that is of no use."""
        if self.lora and not from_model:
            raise InputError("--lora-rank improves a trained model: name it as --init-from")
        if (self.objective.has_reference or self.objective.reply_budget) and not from_model:
            raise InputError(f"{self.objective.name} improves a fine-tuned model: name it as --init-from")

    def for_experts(self, settings: MethodSettings) -> Method:
        """Returns the method for a model with experts, whose stacked matrices take no adapters."""
        if self.lora is None:
            return self
        if refused := [name for name in settings.lora_targets if name not in ATTENTION_PROJECTIONS]:
            raise InputError(
                f"--lora-targets {' '.join(refused)}: in a mixture of experts only attention takes adapters"
            )
        targets = tuple(name for name in self.lora.targets if name in ATTENTION_PROJECTIONS)
        return replace(self, lora=replace(self.lora, targets=targets))

    @property
    def is_built_in(self) -> bool:
        return self.objective.name in BY_NAME

    @property
    def keeps_base(self) -> bool:
        """Whether the first weights are needed to the end, so that the run folder must hold them."""
        return self.objective.has_reference or self.lora is not None

    def flags(self) -> dict[str, Any]:
        """The settled values of the flags that apply."""
        return (self.objective.options() if self.is_built_in else {}) | self._lora_flags()

    def identity(self) -> dict[str, Any]:
        """What a resume may not change, as it comes back from JSON."""
        return dict(json.loads(json.dumps(self.objective.identity() | self._lora_flags())))

    def _lora_flags(self) -> dict[str, Any]:
        lora = self.lora
        return {"lora_rank": lora.rank, "lora_alpha": lora.alpha, "lora_targets": list(lora.targets)} if lora else {}


def _takes(objective: Objective | type[Objective]) -> str:
    return f"takes {' or '.join(KINDS[kind].description for kind in objective.data_kinds)}"
