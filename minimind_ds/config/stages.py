"""The stages of a model's training, and the defaults that suit each. docs/training.md has them as a table."""

from __future__ import annotations

from dataclasses import dataclass, replace

from minimind_ds.config.base_model import Base
from minimind_ds.config.kinds import Kind
from minimind_ds.config.legacy import rules_of
from minimind_ds.config.settings import JobSettings, OptimizerName


@dataclass(frozen=True)
class Stage:
    """What a run gets unless a flag, the JSON or a checkpoint says otherwise."""

    name: str
    optimizer: OptimizerName
    rates: dict[OptimizerName, float]  # fixed ones. With a `rate_share`, `Base.rate` suits them to the model
    warmup_shares: dict[OptimizerName, float]
    # A default length is repeated until it has this many steps, or `max_epochs`.
    min_steps: int = 1
    max_epochs: int = 1
    # Where a loss is a mean over pairs or prompts, "auto" is this many of them, whatever the run's length.
    examples_per_step: int | None = None
    rate_share: float | None = None  # of the rate that the base was pretrained at
    base: Base | None = None  # in a run's own stage, if it starts from a model


PRETRAINING = Stage(
    name="pretraining",
    optimizer="muon",
    rates={"muon": 3e-3, "adamw": 1e-3},  # for --recipe-version 1; else auto.py has them
    warmup_shares={"muon": 0.02, "adamw": 0.1},
)
CONTINUED_PRETRAINING = Stage(
    name="continued pretraining",
    optimizer="muon",
    rates={"muon": 3e-4, "adamw": 1e-4},
    warmup_shares={"muon": 0.1, "adamw": 0.1},
)
# Text for a model whose rate never decayed. The run takes up that rate, and brings it down.
ANNEALING = replace(PRETRAINING, name="annealing")
FINE_TUNING = Stage(
    name="fine-tuning",
    optimizer="adamw",
    rates={"muon": 1e-4, "adamw": 1e-4},
    warmup_shares={"muon": 0.02, "adamw": 0.1},
    min_steps=40,
    max_epochs=8,
    rate_share=1.0,
)
PREFERENCE_TUNING = Stage(
    name="preference tuning",
    optimizer="adamw",
    rates={"muon": 1e-5, "adamw": 1e-5},
    warmup_shares={"muon": 0.1, "adamw": 0.1},
    min_steps=40,
    max_epochs=3,
    examples_per_step=16,
    rate_share=0.0125,  # more learns the pairs faster, but harms what they do not show
)
REINFORCEMENT = Stage(
    name="reinforcement learning",
    optimizer="adamw",
    rates={"muon": 3e-5, "adamw": 3e-5},
    warmup_shares={"muon": 0.05, "adamw": 0.05},
    min_steps=40,
    max_epochs=8,
    examples_per_step=16,
    rate_share=0.2,
)
BY_KIND: dict[Kind, Stage] = {"chat": FINE_TUNING, "pairs": PREFERENCE_TUNING, "prompts": REINFORCEMENT}
LORA_RATE_FACTOR, MAX_LORA_RATE = 10, 5e-3


def _two_digits(rate: float) -> float:
    return float(f"{rate:.2g}")


def _suited(stage: Stage, base: Base) -> Stage:
    if stage is CONTINUED_PRETRAINING and base.held_lr:
        return replace(ANNEALING, optimizer=base.optimizer, rates=stage.rates | {base.optimizer: base.held_lr})
    if stage.rate_share is None:
        return stage
    rates = {name: _two_digits(base.rate(name, stage.rate_share, fixed)) for name, fixed in stage.rates.items()}
    return replace(stage, optimizer=base.optimizer, rates=rates)


def stage_of(
    kind: Kind, from_model: bool, settings: JobSettings, lora: bool = False, base: Base | None = None
) -> Stage:
    """`from_model` is whether the run starts from trained weights. A resumed run may have lost its `base`."""
    rules = rules_of(settings.recipe_version)
    is_continued = from_model and (lora or rules.knows_continued_pretraining)
    stage = BY_KIND.get(kind, CONTINUED_PRETRAINING if is_continued else PRETRAINING)
    if stage is FINE_TUNING and not from_model and (rules.suits_the_base or settings.data_weights or settings.teacher):
        stage = PRETRAINING
    if base and rules.suits_the_base:
        stage = replace(_suited(stage, base), base=base)
    if not lora:
        return stage
    rate = _two_digits(min(MAX_LORA_RATE, stage.rates["adamw"] * LORA_RATE_FACTOR))
    return replace(stage, name=f"{stage.name} with LoRA", optimizer="adamw", rates={"muon": rate, "adamw": rate})
