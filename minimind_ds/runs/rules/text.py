"""The rules for pretraining on text: its passes, its fragments, and its regularisation for repeated data."""

from __future__ import annotations

from dataclasses import replace

from minimind_ds.data.sample.bpe_dropout import BpeDropout
from minimind_ds.data.sample.fragments import Fragments
from minimind_ds.data.sample.transform import Transform
from minimind_ds.data.tokenize.tokenizer import Tokenizer
from minimind_ds.errors import InputError
from minimind_ds.recipe import repeats, sizing
from minimind_ds.recipe.optimizers import FOR_TEXT
from minimind_ds.recipe.recipe import Length, Recipe, RunSize
from minimind_ds.runs.rules.usual import Rules
from minimind_ds.runs.state import RunState

MIN_STATED_FRAGMENT = 16


class TextRules(Rules):
    techniques = ("fragment_length", "bpe_dropout")

    @property
    def _distinct_tokens(self) -> float:
        return self.stats.epoch.targets * self.stats.distinct_share

    def length(self, device_type: str) -> tuple[Length, list[str]]:
        stats = self.stats
        if not stats.epoch.ends or not stats.data:
            return super().length(device_type)
        flops = stats.shape.flops_per_token(stats.epoch.max_seq_len / 4)
        return repeats.length_for(stats.epoch, stats.distinct_share, stats.shape.parameters, flops, device_type)

    def recipe(self, run: RunSize, saved: RunState | None) -> Recipe:
        recipe = super().recipe(run, saved)
        return self._for_resumed_run(recipe, run, saved) if saved else self._for_new_run(recipe, run)

    def transforms(self, recipe: Recipe, tokenizer: Tokenizer) -> list[Transform]:
        transforms: list[Transform] = []
        if recipe.fragment_length:
            transforms.append(Fragments(recipe.fragment_length))
        if recipe.bpe_dropout:
            transforms.append(BpeDropout(tokenizer, recipe.bpe_dropout))
        return transforms + super().transforms(recipe, tokenizer)

    def _for_new_run(self, recipe: Recipe, run: RunSize) -> Recipe:
        """Another optimizer is a user's own recipe, and a run to a target may end at any step: no fragments there."""
        may_have = recipe.optimizer == FOR_TEXT and not self.merged.settings.target_perplexity
        proposed = {"fragment_length": sizing.fragment_length(self.stats.epoch, run) if may_have else 0}
        gaps = {
            name: value
            for name, value in (proposed | self._regularisation(recipe, run)).items()
            if name not in self.merged.recipe
        }
        recipe, row = replace(recipe, **gaps), self.stats.epoch.max_seq_len  # type: ignore[arg-type]
        if (length := recipe.fragment_length) and (length < MIN_STATED_FRAGMENT or length >= row or row % length):
            raise InputError(
                f"--fragment-length {length} must be {MIN_STATED_FRAGMENT} or more, and divide --max-seq-len {row} "
                "into two or more equal parts. 0 turns fragments off."
            )
        return self._with_early_part(recipe, run)

    def _for_resumed_run(self, recipe: Recipe, run: RunSize, saved: RunState) -> Recipe:
        """All stays as it was, unless the length or --bpe-dropout changes."""
        was = saved.config.recipe
        recipe = replace(recipe, early_tokens=was.early_tokens)
        old_run = self.stats.epoch.run_of(was.duration, saved.config.rows_per_step)
        if old_run.length == run.length and recipe.bpe_dropout == was.bpe_dropout:
            return recipe
        # What the rule chose for the old length, it chooses for the new one.
        before, after = self._regularisation(was, old_run), self._regularisation(recipe, run)
        is_automatic = {name: name not in self.merged.given and getattr(recipe, name) == before[name] for name in after}
        recipe = replace(recipe, **{name: after[name] for name in after if is_automatic[name]})  # type: ignore[arg-type]
        # A shorter run must still end on whole rows. A longer one goes back to fragments only for the sake of noise.
        early = self._with_early_part(recipe, run).early_tokens
        if early <= saved.tokens and self.merged.given.get("bpe_dropout") == recipe.bpe_dropout > was.bpe_dropout:
            raise InputError("--bpe-dropout would have no effect, since the run is in its last part, which gets none")
        if recipe.bpe_dropout and early > saved.tokens:
            return replace(recipe, early_tokens=early)
        return replace(recipe, early_tokens=min(was.early_tokens, max(saved.tokens, early)))

    def _regularisation(self, recipe: Recipe, run: RunSize) -> dict[str, float]:
        passes = self.stats.epoch.targets_in(run) / self._distinct_tokens if self.stats.epoch.ends else 1
        rate = recipe.peak_rate(run.tokens_per_step)
        regularisation = repeats.regularisation(
            passes, self._distinct_tokens / self.stats.shape.parameters, run.steps, rate
        )
        return regularisation | {"bpe_dropout": 0.0} if self.merged.given.get("dropout") == 0 else regularisation

    def _with_early_part(self, recipe: Recipe, run: RunSize) -> Recipe:
        tokens = sizing.early_tokens(self.stats.epoch.targets_in(run), self._distinct_tokens)
        return replace(recipe, early_tokens=tokens if recipe.fragment_length or recipe.bpe_dropout else 0)
