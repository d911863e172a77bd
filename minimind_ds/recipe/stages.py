"""The stages of a model's training, and the recipe that suits each. docs/training.md has them as a table."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from minimind_ds.config.kinds import Kind
from minimind_ds.config.settings import OptimizerName
from minimind_ds.recipe.optimizers import FOR_OTHERS_MODELS, FOR_TEXT, OPTIMIZERS, two_digits
from minimind_ds.recipe.recipe import MAX_WARMUP_STEPS, Pretraining, Recipe, RunSize

NOTE, HELD_RATE_NOTE = "pretraining", "held_lr"  # keys among a model folder's notes
PUBLISHED_WIDTH = 576  # SmolLM2-135M's, which the stages' fixed rates suit
LORA_RATE_FACTOR, MAX_LORA_RATE = {"adamw": 10, "muon": 1.25}, 5e-3


class Base(NamedTuple):
    """The model that a run starts from, as far as its defaults go by it."""

    pretraining: Pretraining | None = None  # None if the model does not record it, as other people's do not
    held_lr: float | None = None  # the rate that its last run ended on, if that never decayed

    @classmethod
    def from_notes(cls, notes: dict[str, Any]) -> Base:
        return cls(Pretraining(**notes[NOTE]) if NOTE in notes else None, notes.get(HELD_RATE_NOTE))

    @property
    def optimizer(self) -> OptimizerName:
        return self.pretraining.optimizer if self.pretraining else FOR_OTHERS_MODELS


@dataclass(frozen=True)
class Stage:
    """What a run gets unless something states otherwise."""

    name: str
    warmup_share: float | None = None  # of the run; None is the optimizer's own
    # A default length is repeated until it has this many steps, or `max_epochs`.
    min_steps: int = 1
    max_epochs: int = 1
    # Where a loss is a mean over pairs or prompts, "auto" is this many of them, whatever the run's length.
    examples_per_step: int | None = None
    # A stage after pretraining takes this share of the rate that its base was pretrained at.
    rate_share: float = 0.0
    # A published model was trained for thousands of tokens a parameter, and bears far less. It gets this rate.
    published_rate: float = 0.0
    full_rate_loss: float = 0.0  # see `Recipe.need`


PRETRAINING = Stage("pretraining")
# Conversations for random weights, which need some hundreds of steps to write anything.
PRETRAINING_ON_CHAT = replace(PRETRAINING, min_steps=200, max_epochs=100)
CONTINUED_PRETRAINING = Stage("continued pretraining", warmup_share=0.1)
# Text for a model whose rate never decayed. The run takes up that rate, and brings it down.
ANNEALING = Stage("annealing")
FINE_TUNING = Stage("fine-tuning", min_steps=40, max_epochs=8, rate_share=1.0, published_rate=1e-4, full_rate_loss=0.25)
# The adapters of a small model take longer than its own weights to find a new skill.
FINE_TUNING_ADAPTERS = replace(FINE_TUNING, min_steps=120, max_epochs=16)
PREFERENCE_TUNING = Stage(
    "preference tuning",
    warmup_share=0.1,
    min_steps=40,
    max_epochs=3,
    examples_per_step=16,
    rate_share=0.1,
    published_rate=1e-5,
    full_rate_loss=0.1,
)
REINFORCEMENT = Stage(
    "reinforcement learning",
    warmup_share=0.05,
    min_steps=40,
    max_epochs=8,
    examples_per_step=16,
    rate_share=0.2,
    published_rate=3e-5,
)
# A step has one reply for each prompt, of which only the few wrong tokens teach much. So it needs more steps than GRPO.
ON_POLICY = replace(REINFORCEMENT, name="on-policy distillation", min_steps=100)
BY_KIND: dict[Kind, Stage] = {"chat": FINE_TUNING, "pairs": PREFERENCE_TUNING, "prompts": REINFORCEMENT}


@dataclass(frozen=True)
class Defaults:
    """These suit a model of that hidden size, trained on that kind of data. `base` is None for random weights."""

    kind: Kind
    width: int
    base: Base | None = None
    lora: bool = False
    has_teacher: bool = False

    @property
    def stage(self) -> Stage:
        if self.base is None:
            return PRETRAINING_ON_CHAT if self.kind == "chat" else PRETRAINING
        if self.has_teacher and self.kind == "prompts":
            return ON_POLICY
        if self.lora and self.kind == "chat" and self.base.pretraining:
            return FINE_TUNING_ADAPTERS
        return BY_KIND.get(self.kind, ANNEALING if self.base.held_lr else CONTINUED_PRETRAINING)

    @property
    def name(self) -> str:
        return f"{self.stage.name} with LoRA" if self.lora else self.stage.name

    @property
    def optimizer(self) -> OptimizerName:
        if self.lora and self.kind == "text":
            return FOR_OTHERS_MODELS
        return self.base.optimizer if self.base and self.stage is not CONTINUED_PRETRAINING else FOR_TEXT

    def recipe(self, stated: dict[str, Any], run: RunSize) -> Recipe:
        """The `stated` fields, with the defaults in the gaps."""
        name = stated.get("optimizer", self.optimizer)
        optimizer = OPTIMIZERS[name]
        warmup_share = self.stage.warmup_share or optimizer.warmup_share
        recipe = Recipe(
            name,
            lr=0.0,
            warmup_steps=min(MAX_WARMUP_STEPS, round(run.steps * warmup_share)),
            length=run.length.amount,
            length_unit=run.length.unit,
            pretraining=self.base.pretraining if self.base else None,
            decays_after_warmup=True,
        )
        if self.base is None and not stated.get("muon_lr"):  # a JSON's own two rates stay as they are
            recipe = replace(recipe, **optimizer.pretraining_settings(run.steps, self.width))
        recipe = TypeAdapter(Recipe).validate_python(asdict(recipe) | stated)
        # A rate that --lr-scaling scales is stated for the reference step.
        step_tokens = run.tokens_per_step if recipe.lr_scaling == "none" else recipe.lr_reference_tokens
        if "lr" in stated:
            return recipe
        return replace(recipe, lr=self.rate(name, step_tokens), full_rate_loss=self.stage.full_rate_loss)

    def rate(self, name: OptimizerName, step_tokens: int) -> float:
        """The peak learning rate."""
        if self.lora:
            in_full = replace(self, lora=False).rate(name, step_tokens)
            return two_digits(min(MAX_LORA_RATE, LORA_RATE_FACTOR[name] * in_full))
        optimizer, stage, base = OPTIMIZERS[name], self.stage, self.base
        if base is None:
            return optimizer.pretraining_rate(self.width, step_tokens)
        if stage is ANNEALING and base.held_lr and name == base.optimizer:
            return base.held_lr
        if not stage.rate_share:
            return optimizer.continued_rate
        if base.pretraining is None:
            return two_digits(stage.published_rate * PUBLISHED_WIDTH / self.width)
        # The later stages take small steps, which do not bear the higher rate of a large one.
        return two_digits(stage.rate_share * min(base.pretraining.lr, optimizer.pretraining_rate(self.width)))

    @property
    def reason_for_rate(self) -> str:
        if self.base is None:
            return "the learning rate suits the model's width and the batch size"
        if self.stage is ANNEALING and not self.lora:
            return "the learning rate is the one that the model's own run held to its end"
        if not self.stage.rate_share:
            return f"the learning rate is the default for {self.name}"
        origin = f"a model of hidden size {self.width} whose pretraining is not recorded"
        if pretraining := self.base.pretraining:
            origin = f"a model that was pretrained by {pretraining.optimizer} at {pretraining.lr:g}"
        return f"the learning rate suits {self.name} of {origin}"
