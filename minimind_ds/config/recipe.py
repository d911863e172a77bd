"""The recipe: optimizer, rate, schedule and length, from flags, the JSON, a checkpoint and the defaults."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Literal, NamedTuple

from minimind_ds.config import auto
from minimind_ds.config.base_model import Pretraining
from minimind_ds.config.deepspeed_file import DeepSpeedFile
from minimind_ds.config.legacy import rules_of
from minimind_ds.config.settings import JobSettings, OptimizerName, RateScaling, ScheduleName
from minimind_ds.config.stages import ANNEALING, PRETRAINING, Stage
from minimind_ds.errors import InputError

LengthUnit = Literal["steps", "epochs", "tokens"]

OPTIMIZERS: dict[str, OptimizerName] = {"Adam": "adamw", "AdamW": "adamw", "Muon": "muon"}
SCHEDULERS: dict[str, ScheduleName] = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}

VERSION = 3
MAX_WARMUP_STEPS = 500


class Length(NamedTuple):
    """How long a run is."""

    amount: float
    unit: LengthUnit

    def in_steps(self, tokens_per_epoch: int, steps_per_epoch: int) -> int:
        """An estimate, unless the unit is steps."""
        per_unit = {"steps": 1, "epochs": steps_per_epoch, "tokens": steps_per_epoch / tokens_per_epoch}
        return math.ceil(self.amount * per_unit[self.unit])


class RunSize(NamedTuple):
    """What a new run's defaults go by."""

    length: Length
    steps: int
    tokens_per_step: int
    positions: float  # in the whole run
    max_seq_len: int


class SecondWarmUp(NamedTuple):
    """When a run is extended, its rate climbs back from where it had fallen to."""

    after_step: int
    steps: int
    start: float  # as a share of the peak rate

    def ceiling(self, step: int) -> float:
        """The highest share of the peak rate at `step`."""
        if step <= self.after_step:
            return 1.0
        return self.start + (1 - self.start) * (step - self.after_step) / self.steps


@dataclass(frozen=True)
class Recipe:
    """How the weights are updated, and for how long. Checkpoints hold it.

    A new field needs a default that is true of the checkpoints that lack it.
    """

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
    length: int | float = 1  # only epochs may be a fraction
    length_unit: LengthUnit = "epochs"
    version: int = 1
    embedding_rate_factor: float = 1.0
    query_key_rate_factor: float = 1.0  # for Muon
    embedding_std: float = 0.02  # of random first weights
    second_warmup: SecondWarmUp | None = None
    pretraining: Pretraining | None = None  # of the model that the run began with, which may be gone at its end
    decay_share: float = 0.4  # the part of the run in which the wsd schedule falls to 0

    def peak_rate(self, tokens_per_step: int) -> float:
        """`lr`, scaled with the step size if `lr_scaling` says so."""
        power = {"none": 0.0, "sqrt": 0.5, "linear": 1.0}[self.lr_scaling]
        return float(self.lr * (tokens_per_step / self.lr_reference_tokens) ** power)

    def rate_factor(self, step: int, progress: float) -> float:
        """The share of the peak rate at `step` (from 1), when `progress` (0 to 1) of the run lies before it."""
        decay = {
            "constant": 1.0,
            "linear": 1 - progress,
            "wsd": min(1.0, (1 - progress) / self.decay_share),
            "cosine": self.cosine_floor + (1 - self.cosine_floor) * (1 + math.cos(math.pi * progress)) / 2,
        }[self.schedule]
        if self.second_warmup:
            decay = min(decay, self.second_warmup.ceiling(step))
        return min(decay, step / self.warmup_steps) if step < self.warmup_steps else decay

    def progress(self, steps: int, tokens: int, tokens_per_epoch: int) -> float:
        """The share of the run that lies behind it, after that many steps and tokens."""
        if self.length_unit == "steps":
            return steps / self.length
        return tokens / (self.length * (tokens_per_epoch if self.length_unit == "epochs" else 1))

    def estimated_steps(self, tokens_per_epoch: int, steps_per_epoch: int) -> int:
        """The run's length in steps."""
        return Length(self.length, self.length_unit).in_steps(tokens_per_epoch, steps_per_epoch)

    def changes_from(self, earlier: Recipe) -> list[str]:
        """In words."""
        now = asdict(replace(self, second_warmup=earlier.second_warmup))  # that follows from the length
        changed = {key: old for key, old in asdict(earlier).items() if now[key] != old}
        names = {} if "length_unit" in changed else {"length": f"length in {self.length_unit}"}
        return [f"{names.get(key, key)} {old} -> {now[key]}" for key, old in changed.items()]


def stated_length(settings: JobSettings, file: DeepSpeedFile) -> Length | None:
    """By a flag, or by the JSON's scheduler."""
    stated = _stated(settings, file)
    return Length(stated["length"], stated["length_unit"]) if "length" in stated else None


def reasons(settings: JobSettings, file: DeepSpeedFile, stage: Stage) -> list[str]:
    """Why a new run has its rate, unless somebody stated it."""
    if "lr" in _stated(settings, file):
        return []
    if stage is PRETRAINING and rules_of(settings.recipe_version).scales_pretraining:
        return ["the learning rate suits the model's width and the batch size"]
    if stage.name == ANNEALING.name:
        return ["the learning rate is the one that the model's own run held to its end"]
    if stage.base and stage.rate_share:
        return [f"the learning rate suits {stage.name} of {stage.base.describe()}"]
    return [f"the learning rate is the default for {stage.name}"]


def new(settings: JobSettings, file: DeepSpeedFile, stage: Stage, run: RunSize, width: int) -> Recipe:
    """Flags beat the JSON, and that beats the defaults for this stage, run and hidden size."""
    stated = _stated(settings, file)
    optimizer: OptimizerName = stated.get("optimizer", stage.optimizer)
    defaults = Recipe(
        optimizer,
        lr=stage.rates[optimizer],
        warmup_steps=min(MAX_WARMUP_STEPS, round(run.steps * stage.warmup_shares[optimizer])),
        length=run.length.amount,
        length_unit=run.length.unit,
        version=settings.recipe_version or VERSION,
        pretraining=stage.base.pretraining if stage.base else None,
    )
    if stage is PRETRAINING and rules_of(defaults.version).scales_pretraining:
        given = replace(defaults, **stated)  # a rate that --lr-scaling scales is stated for the reference step
        step_tokens = run.tokens_per_step if given.lr_scaling == "none" else given.lr_reference_tokens
        defaults = replace(defaults, lr=auto.rate(optimizer, width, step_tokens))
        if optimizer == "muon" and not given.muon_lr:  # a JSON's own rates for Muon and AdamW stay as they are
            defaults = replace(defaults, **auto.muon_settings(run.steps, width, defaults.version))
    return replace(defaults, **stated)


def restated(settings: JobSettings, file: DeepSpeedFile, saved: Recipe) -> Recipe:
    """A checkpoint's recipe, with what the flags and the JSON state now."""
    if settings.recipe_version not in (None, saved.version):
        raise InputError(
            f"the run began with --recipe-version {saved.version} and keeps it. Leave the flag out, or start anew."
        )
    return replace(saved, **_stated(settings, file))


def _stated(settings: JobSettings, file: DeepSpeedFile) -> dict[str, Any]:
    stated = _from_file(file)
    if settings.optimizer == "adamw" and stated.get("optimizer") == "muon":
        # Muon's own rate is on another scale, some ten times AdamW's.
        stated = {key: value for key, value in stated.items() if key not in ("lr", "muon_lr")}
    if settings.lr is not None:
        stated["muon_lr"] = None
    return stated | _from_flags(settings)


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
