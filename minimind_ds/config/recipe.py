"""The recipe: optimizer, rate, schedule and length, from flags, the JSON, a checkpoint and the defaults."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Literal

from minimind_ds.config.deepspeed_file import DeepSpeedFile
from minimind_ds.config.kinds import KINDS, Kind
from minimind_ds.config.settings import JobSettings, OptimizerName, RateScaling, ScheduleName

LengthUnit = Literal["steps", "epochs", "tokens"]

OPTIMIZERS: dict[str, OptimizerName] = {"Adam": "adamw", "AdamW": "adamw", "Muon": "muon"}
SCHEDULERS: dict[str, ScheduleName] = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}

WARMUP_SHARE: dict[OptimizerName, float] = {"adamw": 0.1, "muon": 0.02}
MAX_WARMUP_STEPS = 500
WSD_DECAY_SHARE = 0.4
FAR_STEP_RATIO = 8


@dataclass(frozen=True)
class Recipe:
    """How the weights are updated, and for how long. Checkpoints hold it."""

    optimizer: OptimizerName
    lr: float
    warmup_steps: int = 0
    schedule: ScheduleName = "wsd"
    cosine_floor: float = 0.1
    weight_decay: float = 0.1
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-8
    momentum: float = 0.95
    # The matrices' rate on Muon's usual scale, where a JSON states one. Else it follows from `lr`.
    muon_lr: float | None = None
    gradient_clipping: float = 1.0
    lr_scaling: RateScaling = "none"
    lr_reference_tokens: int = 16384
    length: int = 1
    length_unit: LengthUnit = "epochs"

    def peak_rate(self, tokens_per_step: int) -> float:
        """`lr`, scaled with the step size if `lr_scaling` says so."""
        power = {"none": 0.0, "sqrt": 0.5, "linear": 1.0}[self.lr_scaling]
        return float(self.lr * (tokens_per_step / self.lr_reference_tokens) ** power)

    def rate_factor(self, step: int, progress: float) -> float:
        """The share of the peak rate at `step` (from 1), when `progress` (0 to 1) of the run lies before it."""
        decay = {
            "constant": 1.0,
            "linear": 1 - progress,
            "wsd": min(1.0, (1 - progress) / WSD_DECAY_SHARE),
            "cosine": self.cosine_floor + (1 - self.cosine_floor) * (1 + math.cos(math.pi * progress)) / 2,
        }[self.schedule]
        return min(decay, step / self.warmup_steps) if step < self.warmup_steps else decay

    def progress(self, steps: int, tokens: int, tokens_per_epoch: int) -> float:
        """The share of the run that lies behind it, after that many steps and tokens."""
        if self.length_unit == "steps":
            return steps / self.length
        return tokens / (self.length * (tokens_per_epoch if self.length_unit == "epochs" else 1))

    def estimated_steps(self, tokens_per_epoch: int, steps_per_epoch: int) -> int:
        """The run's length in steps."""
        per_unit = {"steps": 1, "epochs": steps_per_epoch, "tokens": steps_per_epoch / tokens_per_epoch}
        return math.ceil(self.length * per_unit[self.length_unit])

    def step_size_warning(self, tokens_per_step: int) -> str | None:
        """For a step far from the size that the rate is meant for."""
        ratio = tokens_per_step / self.lr_reference_tokens
        if self.lr_scaling != "none" or 1 / FAR_STEP_RATIO <= ratio <= FAR_STEP_RATIO:
            return None
        return (
            f"a step of {tokens_per_step:,} tokens is far from the {self.lr_reference_tokens:,} that the rate is "
            "meant for; consider --lr-scaling sqrt, or --tokens-per-step"
        )

    def changes_from(self, earlier: Recipe) -> list[str]:
        """In words."""
        return [f"{key} {old} -> {new}" for key, old in asdict(earlier).items() if (new := getattr(self, key)) != old]


def resolve(
    settings: JobSettings,
    file: DeepSpeedFile,
    kind: Kind,
    tokens_per_epoch: int,
    steps_per_epoch: int,
    saved: Recipe | None = None,
) -> Recipe:
    """Flags beat the JSON. What neither states comes from the checkpoint, or for a new run from the defaults."""
    stated = _from_file(file)
    if settings.optimizer == "adamw" and stated.get("optimizer") == "muon":
        # Muon's own rate is on another scale, some ten times AdamW's.
        stated = {key: value for key, value in stated.items() if key not in ("lr", "muon_lr")}
    if settings.lr is not None:
        stated["muon_lr"] = None
    stated |= _from_flags(settings)
    if saved:
        return replace(saved, **stated)
    optimizer = stated.get("optimizer", KINDS[kind].optimizer)
    recipe = replace(Recipe(optimizer, KINDS[kind].rates[optimizer]), **stated)
    if "warmup_steps" in stated:
        return recipe
    steps = recipe.estimated_steps(tokens_per_epoch, steps_per_epoch)
    return replace(recipe, warmup_steps=min(MAX_WARMUP_STEPS, round(steps * WARMUP_SHARE[optimizer])))


def _from_flags(settings: JobSettings) -> dict[str, Any]:
    stated = {field.name: getattr(settings, field.name, None) for field in fields(Recipe)}
    for unit in ("steps", "epochs", "tokens"):
        if length := getattr(settings, unit):
            stated |= {"length": length, "length_unit": unit}
    return {key: value for key, value in stated.items() if value is not None}


def _from_file(file: DeepSpeedFile) -> dict[str, Any]:
    def translated(block: str, names: dict[str, Any]) -> Any:
        return {name.lower(): ours for name, ours in names.items()}.get(file.get(f"{block}.type", "").lower())

    params, timing = file.get("optimizer.params", {}), file.get("scheduler.params", {})
    optimizer = translated("optimizer", OPTIMIZERS)
    rate = timing.get("warmup_max_lr", params.get("lr"))
    beta1, beta2 = params.get("betas", (None, None))
    stated = {
        "optimizer": optimizer,
        "lr": params.get("adam_lr", rate),
        "muon_lr": params.get("muon_lr", rate) if optimizer == "muon" else None,
        "beta1": beta1,
        "beta2": beta2,
        **{key: params.get(key) for key in ("eps", "weight_decay", "momentum")},
        "schedule": translated("scheduler", SCHEDULERS),
        "cosine_floor": timing.get("cos_min_ratio"),
        "gradient_clipping": file.get("gradient_clipping"),
    }
    if "warmup_num_steps" in timing:
        stated["warmup_steps"] = int(timing["warmup_num_steps"])
    if "total_num_steps" in timing:
        stated |= {"length": int(timing["total_num_steps"]), "length_unit": "steps"}
    return {key: value for key, value in stated.items() if value is not None}
