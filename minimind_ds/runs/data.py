"""A run's examples: its sources, what is held out of them, and the order in which it meets them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from minimind_ds.config.kinds import KINDS, Kind
from minimind_ds.data.sample.examples import Examples
from minimind_ds.data.sample.labels import LabelledRows
from minimind_ds.data.sample.mixture import MixtureSampler
from minimind_ds.data.sample.sampler import RowOrder, Sampler
from minimind_ds.files import json_digest
from minimind_ds.recipe.sizing import Epoch


@dataclass(frozen=True)
class Source:
    """One entry of --data under --data-weights, or else all of --data."""

    name: str
    share: float  # of what the loss counts: targets, or pairs
    train: Examples
    held_out: Examples | None
    distinct_share: float = 1.0  # of its examples; the others are copies


@dataclass(frozen=True)
class Data:
    """This is all that a run trains and evaluates on."""

    sources: list[Source]
    valid: Examples | None  # None for a mixture without --valid, whose sources' validation parts stand for it
    warnings: list[str]
    notes: list[str]  # what else is not trained on
    not_trained: dict[str, Any]  # the whole account of --data; for a mixture, by source
    held_out_ids: dict[str, list[int]]  # by a source's fingerprint
    noticed: set[str] = field(default_factory=set)  # all that the reader counted of any files, and passed over

    @property
    def labelled_rows(self) -> LabelledRows | None:
        """The training examples, if the task is labels."""
        train = self.sources[0].train
        return train if isinstance(train, LabelledRows) else None

    @property
    def mixed_sources(self) -> list[Source]:
        """Empty unless the run has several."""
        return self.sources if len(self.sources) > 1 else []

    @property
    def held_out_sets(self) -> list[Examples]:
        """Returns the sets that the main validation metrics rest on."""
        return [self.valid] if self.valid else [source.held_out for source in self.mixed_sources if source.held_out]

    @property
    def kinds(self) -> list[Kind]:
        """Each source's."""
        return [source.train.kind for source in self.sources]

    @property
    def main_kind(self) -> Kind:
        """The kind with the largest share, which decides the defaults."""
        return max(
            self.kinds, key=lambda kind: sum(source.share for source in self.sources if source.train.kind == kind)
        )

    @property
    def model_kind(self) -> Kind:
        """What the trained model is for: it can chat if any source teaches that."""
        return "chat" if any(KINDS[source.train.kind].uses_chat_template for source in self.sources) else "text"

    @property
    def distinct_share(self) -> float:
        return sum(source.share * source.distinct_share for source in self.sources)

    def target_share(self, source: Source) -> float:
        """Returns the source's share of the targets. The loss counts a pair once, however long it is."""
        if source.train.kind != "pairs":
            return source.share

        def targets(one: Source) -> float:
            return one.share * one.train.targets / (one.train.count - one.train.dropped)

        return targets(source) / sum(map(targets, self.sources))

    @property
    def fingerprint(self) -> str:
        if not self.mixed_sources:
            return self.sources[0].train.fingerprint
        return json_digest([source.train.fingerprint for source in self.sources])[:16]

    @property
    def valid_fingerprint(self) -> str:
        """Empty if nothing is held out."""
        if self.valid:
            return self.valid.fingerprint
        shares = [(source.held_out.fingerprint, source.share) for source in self.mixed_sources if source.held_out]
        return json_digest(shares)[:16] if shares else ""

    def sampler(self, seed: int) -> RowOrder:
        """The order in which a run meets the rows."""
        if not self.mixed_sources:
            return Sampler(self.sources[0].train, seed)
        return MixtureSampler([one.train for one in self.sources], list(map(self.target_share, self.sources)), seed)

    def epoch(self, sampler: RowOrder) -> Epoch:
        """The size of one pass."""
        targets = sampler.targets_per_epoch
        examples = sum(targets * self.target_share(one) * one.train.count / one.train.targets for one in self.sources)
        return Epoch(
            sampler.rows_per_epoch(), targets, sampler.examples.max_seq_len, sampler.has_epochs, round(examples)
        )
