"""The rules that hold unless a task has its own."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from minimind_ds.config.settings import flag_name
from minimind_ds.data.sample.transform import DropoutKeys, Transform
from minimind_ds.data.tokenize.tokenizer import Tokenizer
from minimind_ds.recipe import sizing
from minimind_ds.recipe.recipe import Length, Recipe, RunSize
from minimind_ds.recipe.stages import Defaults
from minimind_ds.runs.merge import Merged
from minimind_ds.runs.state import RunState
from minimind_ds.runs.statistics import RunStatistics

TECHNIQUES = ("bpe_dropout", "fragment_length", "word_dropout")  # fields of the recipe that only some tasks take


@dataclass(frozen=True)
class Rules:
    """They only propose values. A stated one always wins, and the rest of the run sees only the result."""

    merged: Merged
    stats: RunStatistics

    task: ClassVar[Literal["chat", "labels"]] = "chat"
    techniques: ClassVar[tuple[str, ...]] = ()

    @property
    def defaults(self) -> Defaults:
        stats = self.stats
        has_adapters, has_teacher = stats.method.lora is not None, stats.teacher is not None
        return Defaults(stats.kind, stats.shape.hidden_size, stats.base, has_adapters, has_teacher)

    @property
    def stage(self) -> str:
        return self.defaults.name

    @property
    def grad_norm_warning(self) -> float:
        return self.stats.method.objective.grad_norm_warning

    def reasons(self) -> list[str]:
        """Returns why these rules apply, if the user might not expect them."""
        return []

    def length(self, device_type: str) -> tuple[Length, list[str]]:
        """Returns the length of a run that states none, and the reasons."""
        return sizing.ONE_EPOCH, []

    def step(self, rows: int, length: Length) -> tuple[int, Length, list[str]]:
        """Takes the rows that suit the length. Returns the rows and the length to use, and any further reasons."""
        steps = self.stats.epoch.steps(rows)
        epochs = sizing.automatic_epochs(self.defaults.stage, steps, self.stats.distinct_share)
        if "length" in self.merged.recipe or epochs == 1:
            return rows, length, []
        reason = f"the run has {epochs} epochs, since one has too few steps to learn ({steps})"
        return rows, Length(epochs, "epochs"), [reason]

    def proposals(self, run: RunSize) -> dict[str, float]:
        """Returns fields of the recipe, in place of the stage's defaults."""
        return {}

    def recipe(self, run: RunSize, saved: RunState | None) -> Recipe:
        of_the_model = {"initializer_range": self.stats.initializer_range} if self.stats.initializer_range else {}
        return self.defaults.recipe(self.proposals(run) | self.merged.recipe | of_the_model, run)

    def without_idle_techniques(self, recipe: Recipe) -> tuple[Recipe, list[str]]:
        """Returns the recipe and the warnings.

        They are no errors, since --settings may have brought them from another stage.
        """
        idle = [name for name in TECHNIQUES if name not in self.techniques and getattr(recipe, name)]
        warnings = [
            f"{flag_name(name)} has no effect in {self.defaults.name} on this data, so it is 0" for name in idle
        ]
        return replace(recipe, **dict.fromkeys(idle, 0)), warnings  # type: ignore[arg-type]

    def transforms(self, recipe: Recipe, tokenizer: Tokenizer) -> list[Transform]:
        """Returns how the sampler is to vary the data."""
        return [DropoutKeys(recipe.dropout)] if recipe.dropout else []
