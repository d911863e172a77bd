"""How a run trains: its objective, with that objective's options, and whether through LoRA adapters."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from minimind_ds.config.kinds import Kind
from minimind_ds.config.lora import ATTENTION_PROJECTIONS, PROJECTIONS, Lora
from minimind_ds.config.settings import DEPENDENTS, MethodSettings
from minimind_ds.config.watch import Watch
from minimind_ds.errors import InputError

ObjectiveName = Literal["next token", "DPO", "distillation", "GRPO"]
OPTIONS: dict[ObjectiveName, tuple[str, ...]] = {
    "next token": (),
    "DPO": ("dpo_beta", "dpo_loss"),
    "distillation": DEPENDENTS["teacher"],
    "GRPO": DEPENDENTS["reward"],
}
WATCHES: dict[ObjectiveName, Watch] = {
    # DPO's own loss falls even as the model is ruined, so long as the rejected replies suffer more.
    "DPO": Watch("chosen_loss", "loss on the chosen replies", tolerance=0.1),
    # GRPO's loss stays near 0 however the model fares, and its entropy may rise or fall for good reasons.
    "GRPO": Watch(
        "reward",
        "reward",
        higher_is_better=True,
        tolerance=0,
        margin_share=0.5,
        least_margin=0,
        deviation="reward_deviation",
    ),
}


@dataclass(frozen=True)
class Method:
    """The fields' defaults are those of the flags."""

    objective: ObjectiveName = "next token"
    lora: Lora | None = None
    dpo_beta: float = 0.1
    dpo_loss: str = "sum"
    distill_weight: float = 0.5
    distill_temperature: float = 1.5
    group_size: int = 8
    max_new_tokens: int = 256
    temperature: float = 1.0
    kl_weight: float = 0.0

    @classmethod
    def from_flags(cls, settings: MethodSettings, saved: dict[str, Any]) -> Method:
        """Flags beat a checkpoint's `saved` options. Only the data can tell DPO, so `for_data` must follow."""
        given = saved | {name: value for name, value in settings if value not in (None, [])}
        lora = None
        if rank := given.get("lora_rank"):
            targets = tuple(name for name in PROJECTIONS if name in given.get("lora_targets", PROJECTIONS))
            lora = Lora(rank, float(given.get("lora_alpha", 2 * rank)), targets)
        options = {field.name: given[field.name] for field in fields(cls) if field.name in given}
        if settings.reward:
            return cls("GRPO", lora, **options)
        return cls("distillation" if settings.teacher else "next token", lora, **options)

    @classmethod
    def of_saved(cls, objective: Any, options: dict[str, Any]) -> Method:
        """A checkpoint's."""
        return replace(cls.from_flags(MethodSettings(), options), objective=objective)

    def for_data(self, kind: Kind, settings: MethodSettings, from_model: bool) -> Method:
        """`from_model` is whether the run starts from trained weights."""
        if kind != "pairs":
            if settings.dpo_beta or settings.dpo_loss:
                raise InputError("--dpo-beta and --dpo-loss are for preference pairs, and --data holds none")
            return self
        if settings.teacher:
            raise InputError("--data holds preference pairs, and --teacher takes text or conversations")
        if not from_model:
            raise InputError("--data holds preference pairs. DPO improves a fine-tuned model: name it as --init-from.")
        return replace(self, objective="DPO")

    def for_experts(self, settings: MethodSettings) -> Method:
        """For a mixture of experts, whose stacked matrices take no adapters."""
        if self.lora is None:
            return self
        if refused := [name for name in settings.lora_targets if name not in ATTENTION_PROJECTIONS]:
            raise InputError(
                f"--lora-targets {' '.join(refused)}: in a mixture of experts only attention takes adapters"
            )
        targets = tuple(name for name in self.lora.targets if name in ATTENTION_PROJECTIONS)
        return replace(self, lora=replace(self.lora, targets=targets))

    @property
    def watch(self) -> Watch:
        """What the guards judge the model by."""
        return WATCHES.get(self.objective, Watch())

    @property
    def has_reference(self) -> bool:
        """Whether the loss compares the model with what it was before step 1."""
        return self.objective == "DPO" or (self.objective == "GRPO" and self.kl_weight > 0)

    @property
    def keeps_base(self) -> bool:
        """Whether the first weights are needed to the end, so that the run folder must hold them."""
        return self.has_reference or self.lora is not None

    def options(self) -> dict[str, Any]:
        """Those that apply, under their flags' names."""
        options = {name: getattr(self, name) for name in OPTIONS[self.objective]}
        if lora := self.lora:
            options |= {"lora_rank": lora.rank, "lora_alpha": lora.alpha, "lora_targets": list(lora.targets)}
        return options


def reward_names(settings: MethodSettings) -> list[str]:
    """Without their folders, which may differ on another machine."""
    return [Path(name).name for name in settings.reward]
