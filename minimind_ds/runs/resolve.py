"""Fill the gaps in a run's settings, once its model and data are known. `train` and `plan` both decide here.

A resumed run has no gaps, since its record states everything. So no default ever changes a run that has begun.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from minimind_ds.config.batch import BatchSize
from minimind_ds.config.settings import RunSettings
from minimind_ds.data.read.corpus import READER_VERSION
from minimind_ds.data.sample.sampler import ORDER_VERSION
from minimind_ds.errors import InputError
from minimind_ds.objectives.next_token import NextToken
from minimind_ds.objectives.objective import Objective
from minimind_ds.recipe import sizing
from minimind_ds.recipe.recipe import LENGTH_UNITS, Length
from minimind_ds.runs.compression import Choice, stated_choice
from minimind_ds.runs.memory_estimate import MemoryEstimate
from minimind_ds.runs.merge import RECIPE_FIELDS, Merged
from minimind_ds.runs.method import Method
from minimind_ds.runs.rules.labels import LabelRules
from minimind_ds.runs.rules.text import TextRules
from minimind_ds.runs.rules.usual import Rules
from minimind_ds.runs.run_config import RunConfig
from minimind_ds.runs.schedule import Schedule
from minimind_ds.runs.state import RunState
from minimind_ds.runs.statistics import RunStatistics
from minimind_ds.zero import batch, engine_config, precision

MIN_RANK_FILL = 0.8
# The flags that fields of `RunConfig` stand for.
SETTLED_FLAGS = {*RECIPE_FIELDS, *LENGTH_UNITS, "seed", "task", "max_seq_len", "tokens_per_step"}


@dataclass(frozen=True)
class Hardware:
    """This describes real machines, or planned ones. It decides how a step is divided, and never what the step is.

    The kind of device also limits how often little data is repeated, when nothing states the run's length.
    """

    ranks: int
    native_formats: Collection[str]  # the 16-bit formats that the device has
    device_type: str
    memory_limit: int | None  # bytes a rank; None if a plan names no card
    is_plan_for_a_cpu: bool = False  # a plan's memory is always a card's


@dataclass(frozen=True)
class Job:
    """A run's config, and how this hardware begins to carry it out. It is the same on all ranks."""

    config: RunConfig
    method: Method
    schedule: Schedule
    size: BatchSize
    fits_micro_batch: bool  # whether the micro-batch is "auto"
    memory_estimate: MemoryEstimate
    precision_notice: str | None
    compression: Choice | None  # None if it is left to a timing of the link
    warnings: list[str]

    @property
    def reasons(self) -> list[str]:
        """Returns the reasons for all that nobody stated."""
        fitted = ["the micro-batch suits the device's memory, and changes no result"]
        return self.config.reasons + fitted if self.fits_micro_batch else self.config.reasons

    def suits_cuda_graphs(self, objective: Objective, memory_limit: int) -> bool:
        """A graph has one shape. It holds neither hooks, nor a loss scale, nor what other objectives do on the host.

        It keeps its activations for good, so it needs memory to spare. A pass that is too large for that is long
        enough to hide its launches.
        """
        settings, estimate = self.config.settings, self.memory_estimate
        has_hooks = self.size.ranks > 1 or engine_config.why_no_exchange(self.config.file, self.config.precision)
        is_usual = (
            type(objective) is NextToken and settings.batching == "packed" and not settings.gradient_checkpointing
        )
        activations = estimate.activation_bytes(self.size.micro_batch_size, False, "cuda")
        has_room = 2 * (activations + sum(estimate.state_bytes().values())) < memory_limit
        return settings.cuda_graphs and is_usual and has_room and not has_hooks


def rules_for(merged: Merged, stats: RunStatistics, has_labels: bool = False) -> Rules:
    return (LabelRules if has_labels else TextRules if stats.is_pretraining_on_text else Rules)(merged, stats)


def resolve(rules: Rules, hardware: Hardware, saved: RunState | None = None) -> Job:
    """`saved` is the state of the checkpoint that is resumed."""
    merged, stats, defaults = rules.merged, rules.stats, rules.defaults
    settings, file, epoch, shape = merged.settings, merged.file, stats.epoch, stats.shape
    method = stats.method.for_experts(settings) if shape.experts else stats.method
    objective = method.objective
    if settings.target_perplexity and not objective.has_perplexity:
        raise InputError(f"{objective.name} measures no perplexity; leave out --target-perplexity")
    if settings.task not in (None, "auto", rules.task):
        raise InputError(
            f"--task {settings.task} is for records that have their replies, and this run trains by {objective.name}"
        )

    # 1. The length and the step. The step never goes by the hardware, unless a JSON multiplies it out.
    if "length" in merged.recipe:
        length, reasons = Length(merged.recipe["length"], merged.recipe["length_unit"]), list[str]()
    else:
        length, reasons = rules.length("cpu" if hardware.is_plan_for_a_cpu else hardware.device_type)
    rows, length, more_reasons, is_automatic = _step(rules, length)
    reasons += more_reasons
    cap = settings.micro_batch_size if isinstance(settings.micro_batch_size, int) else None
    size = batch.resolve(file, hardware.ranks, cap, settings.accumulation_steps, rows)
    run = epoch.run_of(length, size.rows_per_step)
    warnings = [
        None if is_automatic or saved else sizing.stated_step_warning(defaults, epoch, run),
        _idle_ranks_warning(size, is_automatic, epoch.max_seq_len),
    ]

    # 2. The recipe, which goes by the stage, the model and that step.
    recipe, of_idle_techniques = rules.without_idle_techniques(rules.recipe(run, saved))
    warnings += of_idle_techniques
    if not method.is_built_in:  # its loss may have any scale
        recipe = replace(recipe, full_rate_loss=0.0)
    if recipe.dropout and not objective.has_perplexity:
        raise InputError(f"--dropout is for text and conversations, and this run trains by {objective.name}")
    reasons += rules.reasons()
    if "lr" not in merged.recipe:
        reasons.append(defaults.reason_for_rate)
    if "replay_weight" in method.flags() and settings.replay_weight is None:
        reasons.append("so few and narrow records would make the model forget; --replay-weight 0 turns replay off")
    steps_per_epoch = epoch.steps(size.rows_per_step)
    schedule = Schedule(
        recipe, run.tokens_per_step, epoch.targets, steps_per_epoch, epoch.ends, settings.stop_at_target
    )
    if saved:
        schedule = schedule.going_on_from(saved)
    warnings.append(schedule.warmup_warning())

    # 3. The arithmetic and the micro-batch, which go by the hardware.
    can_emulate = hardware.device_type == "cpu"
    arithmetic, notice = precision.choose(settings.precision, file, hardware.native_formats, can_emulate)
    zero_stage = engine_config.effective_stage(file, arithmetic)
    if settings.matmul == "int8" and precision.asks_for_fp32(settings.precision, file):
        raise InputError("--matmul int8 rounds, and a run that asks for fp32 stays exact; give --precision auto")
    if settings.matmul == "int8" and zero_stage == 3:
        raise InputError("--matmul int8 needs a compiled run, and this one has ZeRO stage 3, which is not compiled")
    is_own_reference = method.lora and not method.lora.trains_embeddings  # with its adapters turned off
    memory_estimate = MemoryEstimate(
        shape,
        epoch.max_seq_len,
        arithmetic,
        zero_stage,
        hardware.ranks,
        recipe.optimizer,
        file.offloads_optimizer,
        lora=method.lora,
        frozen=shape if objective.has_reference and not is_own_reference else stats.teacher,
        loss_by_token=objective.loss_by_token,
        average_weights=recipe.average_weights,
    )
    if objective.reply_budget:
        size = replace(size, rows_each=objective.reply_budget.replies)
    if fits_micro_batch := batch.micro_batch_is_auto(file, settings):
        cap = memory_estimate.rows_that_fit(
            hardware.memory_limit, settings.gradient_checkpointing, hardware.device_type
        )
        size = replace(size, micro_batch_cap=cap)

    config = RunConfig(
        tokenizer=stats.tokenizer,
        data=stats.data,
        data_weights=stats.data_weights,
        shape=shape,
        initial_weights=stats.initial_weights,
        seed=settings.seed or 0,
        max_seq_len=epoch.max_seq_len,
        objective=objective.name,
        method=method.identity() | ({"teacher": stats.teacher_digest} if stats.teacher_digest else {}),
        recipe=schedule.recipe,
        rows_per_step=size.rows_per_step,
        has_automatic_length="length" not in merged.recipe or length == merged.automatic_length,
        held_out=stats.held_out,
        held_out_count=sum(map(len, stats.held_out.values())),
        distinct_share=stats.distinct_share,
        task=rules.task,
        valid_fingerprint=stats.valid_fingerprint,
        code_digest=stats.code_digest,
        revisions=stats.revisions,
        earlier_stages=stats.earlier_stages,
        reader_version=READER_VERSION,
        data_order=ORDER_VERSION,
        settings=_other_settings(settings, method, rules),
        directory=str(Path.cwd()),
        deepspeed=file.as_written,
        precision=arithmetic,
        zero_stage=zero_stage,
        stage=(saved and saved.config.stage) or rules.stage,
        reasons=saved.config.reasons if saved else reasons,
    )
    compression = stated_choice(settings, file, arithmetic, hardware.ranks)
    said = list(filter(None, warnings))
    return Job(config, method, schedule, size, fits_micro_batch, memory_estimate, notice, compression, said)


def _step(rules: Rules, length: Length) -> tuple[int | None, Length, list[str], bool]:
    """Returns the rows, which are None where the DeepSpeed file decides, and the length, which may have grown.

    Then come the reasons, and whether the step is the rule's.
    """
    merged, epoch = rules.merged, rules.stats.epoch
    if isinstance(merged.settings.tokens_per_step, int):
        return max(1, round(merged.settings.tokens_per_step / epoch.max_seq_len)), length, [], False
    if merged.rows_per_step or not batch.step_is_auto(merged.file, merged.settings):
        return merged.rows_per_step, length, [], False
    unsuited = batch.DEFAULT_ROWS_PER_STEP, "--steps gives no length to suit the batch size to; --tokens does"
    rows, reason = sizing.automatic_rows(rules.defaults, epoch, length) or unsuited
    rows, length, reasons = rules.step(rows, length)
    return rows, length, [reason, *reasons], True


def _other_settings(settings: RunSettings, method: Method, rules: Rules) -> RunSettings:
    threshold = settings.grad_norm_warning or rules.grad_norm_warning
    values = settings.model_dump(exclude=SETTLED_FLAGS) | method.flags() | {"grad_norm_warning": threshold}
    return RunSettings.model_validate(values)


def _idle_ranks_warning(size: BatchSize, is_automatic: bool, max_seq_len: int) -> str | None:
    room = size.rows_per_rank * size.ranks
    if size.rows_per_step >= size.ranks and (not is_automatic or size.rows_per_step / room >= MIN_RANK_FILL):
        return None
    return (
        f"a step of {size.rows_in_words} is too small to fill {size.ranks} ranks: "
        f"{1 - size.rows_per_step / room:.0%} of their work is filler. "
        f"Use fewer ranks, or --tokens-per-step {room * max_seq_len}, which changes the update."
    )
