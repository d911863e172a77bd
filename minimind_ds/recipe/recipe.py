"""The recipe: a run's optimizer, learning rate, schedule and length."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, NamedTuple, get_args

from minimind_ds.config.settings import OptimizerName, RateScaling, ScheduleName
from minimind_ds.zero.deepspeed_file import DeepSpeedFile
from minimind_ds.zero.lint import OPTIMIZER_TYPES, SCHEDULER_TYPES

LengthUnit = Literal["steps", "epochs", "tokens"]
LENGTH_UNITS: tuple[LengthUnit, ...] = get_args(LengthUnit)
MAX_WARMUP_STEPS = 500
# What DeepSpeed's schedulers take for a key that a file leaves out.
SCHEDULER_DEFAULTS = {"warmup_type": "log", "warmup_num_steps": 1000, "cos_min_ratio": 0.0001}


class Pretraining(NamedTuple):
    """How a model was trained from random weights. Every model that is made from it passes this on."""

    optimizer: OptimizerName
    lr: float  # the peak


class Length(NamedTuple):
    """How long a run is."""

    amount: float
    unit: LengthUnit

    def to(self, unit: LengthUnit, tokens_per_epoch: float, steps_per_epoch: float = math.nan) -> float:
        """Returns the length in another unit. To or from steps, that is an estimate."""
        in_an_epoch = {"epochs": 1, "tokens": tokens_per_epoch, "steps": steps_per_epoch}
        return self.amount if unit == self.unit else self.amount * in_an_epoch[unit] / in_an_epoch[self.unit]


class RunSize(NamedTuple):
    """What a new run's defaults go by."""

    length: Length
    steps: int
    tokens_per_step: int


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
    embedding_rate_factor: float = 1.0
    query_key_rate_factor: float = 1.0  # for Muon
    embedding_std: float = 0.02  # of random first weights
    second_warmup: SecondWarmUp | None = None
    pretraining: Pretraining | None = None  # of the model that the run began with, which may be gone at its end
    decay_share: float = 0.4  # the part of the run in which the wsd schedule falls to 0
    full_rate_loss: float = 0.0  # see `need`
    signed_norm: bool = False  # see `initial_weights`
    dropout: float = 0.0
    average_weights: bool = False  # whether the last step ends on a running average of all steps' weights
    # For the run's first `early_tokens`, text is read in fragments of that length, and that share of tokens is split.
    early_tokens: int = 0
    fragment_length: int = 0
    bpe_dropout: float = 0.0  # for labels, it is in the prompts of the whole run
    word_dropout: float = 0.0  # in the prompts of a table of labels
    initializer_range: float = 0.02  # the standard deviation of random first matrices
    # A DeepSpeed file's scheduler sets these three, and the curve is then that of DeepSpeed's own class.
    warmup_type: Literal["log", "linear"] | None = None
    warmup_min_lr: float = 0.0  # also where a linear schedule ends
    warmup_min_ratio: float = 0.0
    decays_after_warmup: bool = False  # else the decay counts from step 0, so that the warm-up never reaches the peak
    decay_gain: float = 1.0  # above 1 in a run that was shortened, whose rate falls from where it was then

    def peak_rate(self, tokens_per_step: int) -> float:
        """`lr`, scaled with the step size if `lr_scaling` says so."""
        power = {"none": 0.0, "sqrt": 0.5, "linear": 1.0}[self.lr_scaling]
        return float(self.lr * (tokens_per_step / self.lr_reference_tokens) ** power)

    @property
    def floor(self) -> float:
        """The share of the peak rate that the decay ends on."""
        return {"cosine": self.cosine_floor, "linear": min(1.0, self.warmup_min_lr / self.lr)}.get(self.schedule, 0.0)

    def rate_factor(self, step: int, progress: float, total_steps: float = math.inf) -> float:
        """The share of the peak rate at `step` (from 1), when `progress` (0 to 1) of the run lies before it."""
        left = min(1.0, self.decay_gain * self._decay_left(progress, total_steps))
        factor = min(self.floor + (1 - self.floor) * left, self._warmup_factor(step))
        return min(factor, self.second_warmup.ceiling(step)) if self.second_warmup else factor

    def _warmup_factor(self, step: int) -> float:
        if step > self.warmup_steps:
            return 1.0
        if self.warmup_type is None:
            return step / self.warmup_steps
        steps, start = max(2, self.warmup_steps), min(1.0, self.warmup_min_ratio or self.warmup_min_lr / self.lr)
        risen = math.log(step, steps) if self.warmup_type == "log" else (step - 1) / steps
        return start + (1 - start) * risen

    def _decay_left(self, progress: float, total_steps: float) -> float:
        """It goes from 1 before the decay to 0 at its end."""
        span = 1 - self.warmup_steps / total_steps if self.decays_after_warmup else 1.0
        if self.schedule == "constant" or span <= 0:
            return 1.0
        if self.schedule == "cosine" and self.warmup_type:
            progress += 1 / total_steps  # DeepSpeed's cosine is a step ahead of its other curves
        left = min(1.0, max(0.0, 1 - progress) / (min(span, self.decay_share) if self.schedule == "wsd" else span))
        return (1 - math.cos(math.pi * left)) / 2 if self.schedule == "cosine" else left

    def need(self, loss: float) -> float:
        """The share of the rate that data with that loss gets.

        Both optimizers take full steps however small the gradient is. On replies that the model knows already, those
        are all noise, and wear down what else it can do. So the rate falls with the loss, as in Polyak's step size.
        """
        return loss / self.full_rate_loss if 0 <= loss < self.full_rate_loss else 1.0

    @property
    def duration(self) -> Length:
        return Length(self.length, self.length_unit)

    def changes_from(self, earlier: Recipe) -> list[str]:
        """Describes the changes, without what follows from a new length."""
        now = asdict(replace(self, second_warmup=earlier.second_warmup, decay_gain=earlier.decay_gain))
        changed = {key: old for key, old in asdict(earlier).items() if now[key] != old}
        names = {} if "length_unit" in changed else {"length": f"length in {self.length_unit}"}
        return [f"{names.get(key, key)} {old} -> {now[key]}" for key, old in changed.items()]


def stated_in(file: DeepSpeedFile) -> dict[str, Any]:
    """What a DeepSpeed file says of the recipe, by the names of `Recipe`'s fields. Its length is `steps`."""

    def translated(block: str, names: dict[str, Any]) -> Any:
        return {name.lower(): ours for name, ours in names.items()}.get(file.get(f"{block}.type", "").lower())

    params, timing = file.get("optimizer.params", {}), file.get("scheduler.params", {})
    if file.get("scheduler.type"):
        defaults = SCHEDULER_DEFAULTS.items()
        timing = {key: value for key, value in defaults if not file.says_auto(f"scheduler.params.{key}")} | timing
    optimizer = translated("optimizer", OPTIMIZER_TYPES)
    rate = timing.get("warmup_max_lr", params.get("lr"))
    beta1, beta2 = params.get("betas", (None, None))
    stated = {
        "optimizer": optimizer,
        "lr": params.get("adam_lr", rate),
        "muon_lr": params.get("muon_lr", rate) if optimizer == "muon" else None,
        "beta1": beta1,
        "beta2": beta2,
        **{key: params.get(key) for key in ("eps", "weight_decay", "momentum")},
        "schedule": translated("scheduler", SCHEDULER_TYPES),
        "cosine_floor": timing.get("cos_min_ratio"),
        **{key: timing.get(key) for key in ("warmup_type", "warmup_min_lr", "warmup_min_ratio")},
        "gradient_clipping": file.get("gradient_clipping"),
    }
    if "warmup_num_steps" in timing:
        stated["warmup_steps"] = int(timing["warmup_num_steps"])
    if "total_num_steps" in timing:
        stated["steps"] = int(timing["total_num_steps"])
    return {key: value for key, value in stated.items() if value is not None}
