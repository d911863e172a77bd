"""Batch arithmetic: a step's rows, and how ranks and micro-batches divide them."""

from __future__ import annotations

from dataclasses import dataclass, replace

from minimind_ds.config.units import counted

IGNORE = -100  # in place of a target: this position is not trained on


def ceil_div(numerator: int, denominator: int) -> int:
    """The quotient, rounded up."""
    return -(-numerator // denominator)


@dataclass(frozen=True)
class BatchSize:
    """A step's rows, and the most that a rank may compute at once."""

    rows_per_step: int
    micro_batch_cap: int
    ranks: int
    rows_each: int = 1  # the most rows that one of the step's rows becomes, as a prompt does with its replies

    @property
    def rows_per_rank(self) -> int:
        """This counts the rows of the fullest rank."""
        return ceil_div(self.rows_per_step * self.rows_each, self.ranks)

    @property
    def accumulation_steps(self) -> int:
        """How many micro-batches a rank computes in a step."""
        return ceil_div(self.rows_per_rank, self.micro_batch_cap)

    @property
    def micro_batch_size(self) -> int:
        """The cap, lowered so that the micro-batches are even: 9 rows under a cap of 8 go as 5 and 4."""
        return ceil_div(self.rows_per_rank, self.accumulation_steps)

    @property
    def rows_in_words(self) -> str:
        return counted(self.rows_per_step, "rows")

    def capped(self, rows: int) -> BatchSize:
        """Returns the same step, in micro-batches of at most `rows`."""
        return replace(self, micro_batch_cap=min(rows, self.micro_batch_cap))

    def in_narrower_rows(self, factor: int) -> BatchSize:
        """As many positions in a micro-batch, for rows that are that many times narrower."""
        return replace(self, rows_each=self.rows_each * factor, micro_batch_cap=self.micro_batch_size * factor)

    def describe(self) -> str:
        """The arithmetic, in words."""
        product = self.micro_batch_size * self.accumulation_steps * self.ranks
        terms = f"micro-batch {self.micro_batch_size} x accumulation {self.accumulation_steps} x ranks {self.ranks}"
        if self.rows_each > 1:
            return f"{self.rows_per_step} prompts a step with {self.rows_each} replies each, in at most {terms}"
        filler = f", less {product - self.rows_per_step} of filler" if product != self.rows_per_step else ""
        return f"{self.rows_in_words} a step = {terms}{filler}"
