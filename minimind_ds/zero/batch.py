"""What a DeepSpeed file's three batch keys mean, beside the flags."""

from __future__ import annotations

from minimind_ds.config.batch import BatchSize, ceil_div
from minimind_ds.config.settings import JobSettings
from minimind_ds.errors import InputError
from minimind_ds.zero.deepspeed_file import DeepSpeedFile

KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
DEFAULT_MICRO_BATCH_SIZE = 8
DEFAULT_ACCUMULATION_STEPS = 2
DEFAULT_ROWS_PER_STEP = 16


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
    if not (total or accumulation or accumulation_steps) and (has_auto(file) or not (micro or micro_batch_size)):
        return BatchSize(DEFAULT_ROWS_PER_STEP, cap, ranks)  # nobody has multiplied it out, so ranks must not count
    if accumulation_steps or not total:
        return BatchSize(cap * (accumulation_steps or accumulation or DEFAULT_ACCUMULATION_STEPS) * ranks, cap, ranks)
    if not micro_batch_size:
        _require_product(file, total, cap, accumulation or ceil_div(total, cap * ranks), ranks)
    return BatchSize(total, cap, ranks)


class BatchMismatch(InputError):
    def __init__(self, file: DeepSpeedFile, problem: str) -> None:
        super().__init__(f"{file.path}: {problem}")
        self.problem = problem


def _require_product(file: DeepSpeedFile, total: int, micro: int, accumulation: int, ranks: int) -> None:
    product = micro * accumulation * ranks
    if product != total:
        raise BatchMismatch(
            file,
            f"train_batch_size is {total}, but micro-batch {micro} x accumulation {accumulation} x "
            f"ranks {ranks} = {product}. Remove train_batch_size or set it to {product}, or pass --tokens-per-step.",
        )
