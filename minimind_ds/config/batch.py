"""Batch arithmetic: a step's rows, and how ranks and micro-batches divide them."""

from __future__ import annotations

from dataclasses import dataclass, replace

from minimind_ds.config.deepspeed_file import DeepSpeedFile
from minimind_ds.config.settings import JobSettings
from minimind_ds.errors import InputError

KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
DEFAULT_MICRO_BATCH_SIZE = 8
DEFAULT_ACCUMULATION_STEPS = 2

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
        """On the fullest rank."""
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
        return "1 row" if self.rows_per_step == 1 else f"{self.rows_per_step} rows"

    def capped(self, rows: int) -> BatchSize:
        """The same step, in micro-batches of at most `rows`."""
        return replace(self, micro_batch_cap=min(rows, self.micro_batch_cap))

    def describe(self) -> str:
        """The arithmetic, in words."""
        product = self.micro_batch_size * self.accumulation_steps * self.ranks
        terms = f"micro-batch {self.micro_batch_size} x accumulation {self.accumulation_steps} x ranks {self.ranks}"
        if self.rows_each > 1:
            return f"{self.rows_per_step} prompts a step with {self.rows_each} replies each, in at most {terms}"
        filler = f", less {product - self.rows_per_step} of filler" if product != self.rows_per_step else ""
        return f"{self.rows_in_words} a step = {terms}{filler}"


def _stated(file: DeepSpeedFile) -> list[int | None]:
    return [int(file.get(key, 0)) or None for key in KEYS]


def implied_ranks(file: DeepSpeedFile) -> int | None:
    """The rank count that the file was written for, if it states all three batch keys."""
    total, micro, accumulation = _stated(file)
    return max(1, total // (micro * accumulation)) if total and micro and accumulation else None


def has_auto(file: DeepSpeedFile) -> bool:
    """Whether the file leaves any of the batch to us in so many words."""
    return any(map(file.says_auto, KEYS))


def step_is_auto(file: DeepSpeedFile, settings: JobSettings) -> bool:
    """A micro-batch alone is only a cap. Any other number fixes the step."""
    if settings.tokens_per_step or settings.accumulation_steps:
        return settings.tokens_per_step == "auto"
    total, _, accumulation = _stated(file)
    return has_auto(file) and not total and not accumulation


def micro_batch_is_auto(file: DeepSpeedFile, settings: JobSettings) -> bool:
    """Beside a number for the accumulation, the micro-batch makes the step, which must not depend on the device."""
    if settings.micro_batch_size or settings.accumulation_steps:
        return settings.micro_batch_size == "auto"
    _, micro, accumulation = _stated(file)
    return has_auto(file) and not micro and not accumulation


def resolve(
    file: DeepSpeedFile,
    ranks: int,
    micro_batch_size: int | None = None,
    accumulation_steps: int | None = None,
    rows_per_step: int | None = None,
) -> BatchSize:
    """The arguments beat the file, and the file beats the defaults."""
    total, micro, accumulation = _stated(file)
    if total and not micro:
        micro = ceil_div(total, ranks * (accumulation or 1))
    cap = micro_batch_size or micro or DEFAULT_MICRO_BATCH_SIZE
    if rows_per_step:
        return BatchSize(rows_per_step, cap, ranks)
    if accumulation_steps or not total:
        return BatchSize(cap * (accumulation_steps or accumulation or DEFAULT_ACCUMULATION_STEPS) * ranks, cap, ranks)
    if not micro_batch_size:
        _require_product(file, total, cap, accumulation or ceil_div(total, cap * ranks), ranks)
    return BatchSize(total, cap, ranks)


def _require_product(file: DeepSpeedFile, total: int, micro: int, accumulation: int, ranks: int) -> None:
    product = micro * accumulation * ranks
    if product != total:
        raise InputError(
            f"{file.path}: train_batch_size is {total}, but micro-batch {micro} x accumulation {accumulation} x "
            f"ranks {ranks} = {product}. Remove train_batch_size or set it to {product}, or pass --tokens-per-step."
        )
