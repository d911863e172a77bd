"""Add to a recipe for pretraining on text its fragments, and its remedies for repeated data."""

from __future__ import annotations

from dataclasses import dataclass, replace

from minimind_ds.errors import InputError
from minimind_ds.recipe import repeats, sizing
from minimind_ds.recipe.optimizers import FOR_TEXT
from minimind_ds.recipe.recipe import Length, Recipe, RunSize
from minimind_ds.recipe.sizing import Epoch
from minimind_ds.runs.merge import Merged
from minimind_ds.runs.state import RunState

MIN_STATED_FRAGMENT = 16


@dataclass(frozen=True)
class TextRules:
    """For one model and its data."""

    epoch: Epoch
    distinct_tokens: float  # of one pass, less copies
    parameters: int
    merged: Merged

    def for_new_run(self, recipe: Recipe, run: RunSize) -> Recipe:
        """Another optimizer is a user's own recipe, and a run to a target may end at any step: no fragments there."""
        may_have = recipe.optimizer == FOR_TEXT and not self.merged.settings.target_perplexity
        proposed = {"fragment_length": sizing.fragment_length(self.epoch, run) if may_have else 0}
        gaps = {
            name: value
            for name, value in (proposed | self._remedies(recipe, run)).items()
            if name not in self.merged.recipe
        }
        recipe, row = replace(recipe, **gaps), self.epoch.max_seq_len  # type: ignore[arg-type]
        if (length := recipe.fragment_length) and (length < MIN_STATED_FRAGMENT or length >= row or row % length):
            raise InputError(
                f"--fragment-length {length} must be {MIN_STATED_FRAGMENT} or more, and divide --max-seq-len {row} "
                "into two or more equal parts. 0 turns fragments off."
            )
        return self._with_early_part(recipe, run)

    def for_resumed_run(self, recipe: Recipe, run: RunSize, saved: RunState) -> Recipe:
        """All stays as it was, unless the length or --bpe-dropout changes."""
        was = saved.config.recipe
        recipe = replace(recipe, early_tokens=was.early_tokens)
        old_run = self.epoch.run_of(Length(was.length, was.length_unit), saved.config.rows_per_step)
        if old_run.length == run.length and recipe.bpe_dropout == was.bpe_dropout:
            return recipe
        # What the rule chose for the old length, it chooses for the new one.
        before, after = self._remedies(was, old_run), self._remedies(recipe, run)
        is_automatic = {name: name not in self.merged.given and getattr(recipe, name) == before[name] for name in after}
        recipe = replace(recipe, **{name: after[name] for name in after if is_automatic[name]})  # type: ignore[arg-type]
        # A shorter run must still end on whole rows. A longer one goes back to fragments only for the sake of noise.
        early = self._with_early_part(recipe, run).early_tokens
        if early <= saved.tokens and self.merged.given.get("bpe_dropout") == recipe.bpe_dropout > was.bpe_dropout:
            raise InputError("--bpe-dropout would have no effect, since the run is in its last part, which gets none")
        if recipe.bpe_dropout and early > saved.tokens:
            return replace(recipe, early_tokens=early)
        return replace(recipe, early_tokens=min(was.early_tokens, max(saved.tokens, early)))

    def _remedies(self, recipe: Recipe, run: RunSize) -> dict[str, float]:
        passes = self.epoch.targets_in(run) / self.distinct_tokens if self.epoch.ends else 1  # a mixture's differ
        rate = recipe.peak_rate(run.tokens_per_step)
        remedies = repeats.remedies(passes, self.distinct_tokens / self.parameters, run.steps, rate)
        return remedies | {"bpe_dropout": 0.0} if self.merged.given.get("dropout") == 0 else remedies

    def _with_early_part(self, recipe: Recipe, run: RunSize) -> Recipe:
        tokens = sizing.early_tokens(self.epoch.targets_in(run), self.distinct_tokens)
        return replace(recipe, early_tokens=tokens if recipe.fragment_length or recipe.bpe_dropout else 0)
