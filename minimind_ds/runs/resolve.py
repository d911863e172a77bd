"""Fill the gaps in a run's settings, once its model and data are known. `train` and `plan` both decide here.

A resumed run has no gaps, since its record states everything. So no default ever changes a run that has begun.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from minimind_ds.config.batch import BatchSize
from minimind_ds.config.kinds import Kind
from minimind_ds.config.settings import RunSettings, flag_name
from minimind_ds.data.read.corpus import READER_VERSION
from minimind_ds.data.sample.sampler import ORDER_VERSION
from minimind_ds.errors import InputError
from minimind_ds.model.shape import ModelShape
from minimind_ds.recipe import labels as label_rules
from minimind_ds.recipe import repeats, sizing
from minimind_ds.recipe.recipe import LENGTH_UNITS, Length
from minimind_ds.recipe.sizing import Epoch
from minimind_ds.recipe.stages import Base, Defaults
from minimind_ds.runs.compression import Choice, stated_choice
from minimind_ds.runs.memory_estimate import MemoryEstimate
from minimind_ds.runs.merge import RECIPE_FIELDS, Merged
from minimind_ds.runs.method import Method
from minimind_ds.runs.run_config import RunConfig
from minimind_ds.runs.schedule import Schedule
from minimind_ds.runs.state import RunState
from minimind_ds.runs.text_recipe import TextRules
from minimind_ds.zero import batch, engine_config, precision

MIN_RANK_FILL = 0.8
FOR_PRETRAINING, FOR_LABELS = ("fragment_length", "bpe_dropout"), ("word_dropout", "bpe_dropout")
# The flags that fields of `RunConfig` stand for.
SETTLED_FLAGS = {*RECIPE_FIELDS, *LENGTH_UNITS, "seed", "task", "max_seq_len", "tokens_per_step"}


@dataclass(frozen=True)
class Hardware:
    """Of real machines, or of planned ones. It decides how a step is divided, and never what the step is.

    The kind of device also limits how often little data is repeated, when nothing states the run's length.
    """

    ranks: int
    native_formats: Collection[str]  # the 16-bit formats that the device has
    device_type: str
    memory_limit: int | None  # bytes a rank; None if a plan names no card
    is_plan_for_a_cpu: bool = False  # a plan's memory is always a card's


@dataclass(frozen=True)
class RunStatistics:
    """What the model and the data turned out to be. A plan without data has no fingerprints."""

    shape: ModelShape
    method: Method
    epoch: Epoch
    kind: Kind = "text"  # of most of the data
    is_all_text: bool = True
    distinct_share: float = 1.0  # of the examples; the others are copies
    has_labels: bool = False
    base: Base | None = None  # None for random weights
    teacher: ModelShape | None = None
    initializer_range: float | None = None  # that a new model's config.json states
    # These go into `RunConfig` as they are.
    tokenizer: str = ""
    initial_weights: str | None = None
    teacher_digest: str | None = None
    data: str = ""
    data_weights: list[float] = field(default_factory=list)
    held_out: dict[str, list[int]] = field(default_factory=dict)
    valid_fingerprint: str = ""
    code_digest: str = ""
    revisions: dict[str, str] = field(default_factory=dict)  # of the data sets that are on a hub
    earlier_stages: list[dict[str, Any]] = field(default_factory=list)  # of the model that it starts from

    @property
    def is_pretraining_on_text(self) -> bool:
        """From random weights, and with no teacher."""
        return self.base is None and self.is_all_text and self.method.objective.has_perplexity and self.teacher is None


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
        """For all that nobody stated."""
        fitted = ["the micro-batch suits the device's memory, and changes no result"]
        return self.config.reasons + fitted if self.fits_micro_batch else self.config.reasons


def resolve(merged: Merged, stats: RunStatistics, hardware: Hardware, saved: RunState | None = None) -> Job:
    """`saved` is the state of the checkpoint that is resumed."""
    settings, file, epoch, shape = merged.settings, merged.file, stats.epoch, stats.shape
    method = stats.method.for_experts(settings) if shape.experts else stats.method
    objective = method.objective
    if settings.target_perplexity and not objective.has_perplexity:
        raise InputError(f"{objective.name} measures no perplexity; leave out --target-perplexity")
    if settings.task == "labels" and not stats.has_labels:
        raise InputError(
            f"--task labels is for records that have their replies, and this run trains by {objective.name}"
        )
    distinct_share = saved.config.distinct_share if saved else stats.distinct_share  # a resume counts no copies
    defaults = Defaults(stats.kind, shape.hidden_size, stats.base, method.lora is not None, stats.teacher is not None)

    # 1. The length and the step. The step never goes by the hardware, unless a JSON multiplies it out.
    length, reasons = _length(merged, stats, "cpu" if hardware.is_plan_for_a_cpu else hardware.device_type)
    rows, length, more_reasons, is_automatic = _step(merged, stats, defaults, length)
    reasons += more_reasons
    cap = settings.micro_batch_size if isinstance(settings.micro_batch_size, int) else None
    size = batch.resolve(file, hardware.ranks, cap, settings.accumulation_steps, rows)
    run = epoch.run_of(length, size.rows_per_step)
    warnings = [
        None if is_automatic or saved else sizing.stated_step_warning(defaults, epoch, run),
        _idle_ranks_warning(size, is_automatic, epoch.max_seq_len),
    ]

    # 2. The recipe, which goes by the stage, the model and that step.
    for_labels = label_rules.recipe_for(epoch, run, bool(stats.base)) if stats.has_labels else {}
    of_the_model = {"initializer_range": stats.initializer_range} if stats.initializer_range else {}
    recipe = defaults.recipe(for_labels | merged.recipe | of_the_model, run)
    if stats.is_pretraining_on_text:
        rules = TextRules(epoch, epoch.targets * distinct_share, shape.parameters, merged)
        recipe = rules.for_resumed_run(recipe, run, saved) if saved else rules.for_new_run(recipe, run)
    suited = FOR_PRETRAINING if stats.is_pretraining_on_text else FOR_LABELS if stats.has_labels else ()
    for name in sorted({*FOR_PRETRAINING, *FOR_LABELS} - set(suited)):
        if getattr(recipe, name):  # no error, since --settings may have brought it from another stage
            warnings.append(f"{flag_name(name)} has no effect in {defaults.name} on this data, so it is 0")
            recipe = replace(recipe, **{name: 0})  # type: ignore[arg-type]
    if not method.is_built_in:  # its loss may have any scale
        recipe = replace(recipe, full_rate_loss=0.0)
    if recipe.dropout and not objective.has_perplexity:
        raise InputError(f"--dropout is for text and conversations, and this run trains by {objective.name}")
    if stats.has_labels and settings.task != "labels":
        reasons.append("the replies are a column of recurring names, so they are labels; --task chat overrules that")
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
    memory_estimate = MemoryEstimate(
        shape,
        epoch.max_seq_len,
        arithmetic,
        zero_stage,
        hardware.ranks,
        recipe.optimizer,
        file.offloads_optimizer,
        lora=method.lora,
        frozen=shape if objective.has_reference and not method.lora else stats.teacher,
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
        distinct_share=distinct_share,
        task="labels" if stats.has_labels else "chat",
        valid_fingerprint=stats.valid_fingerprint,
        code_digest=stats.code_digest,
        revisions=stats.revisions,
        earlier_stages=stats.earlier_stages,
        reader_version=READER_VERSION,
        data_order=ORDER_VERSION,
        settings=_other_settings(settings, method, stats.has_labels),
        directory=str(Path.cwd()),
        deepspeed=file.as_written,
        precision=arithmetic,
        zero_stage=zero_stage,
        stage=(saved and saved.config.stage)
        or (label_rules.STAGE if stats.has_labels and not stats.base else defaults.name),
        reasons=saved.config.reasons if saved else reasons,
    )
    compression = stated_choice(settings, file, arithmetic, hardware.ranks)
    said = list(filter(None, warnings))
    return Job(config, method, schedule, size, fits_micro_batch, memory_estimate, notice, compression, said)


def _length(merged: Merged, stats: RunStatistics, device_type: str) -> tuple[Length, list[str]]:
    """With the reasons."""
    epoch, shape = stats.epoch, stats.shape
    if "length" in merged.recipe:
        return Length(merged.recipe["length"], merged.recipe["length_unit"]), []
    if stats.has_labels:
        length, reason = label_rules.length_for(epoch, stats.distinct_share, shape.parameters, bool(stats.base))
        return length, [reason]
    if stats.is_pretraining_on_text and epoch.ends and stats.data:
        flops = shape.flops_per_token(epoch.max_seq_len / 4)
        return repeats.length_for(epoch, stats.distinct_share, shape.parameters, flops, device_type)
    return sizing.ONE_EPOCH, []


def _step(
    merged: Merged, stats: RunStatistics, defaults: Defaults, length: Length
) -> tuple[int | None, Length, list[str], bool]:
    """The rows, which are None where the DeepSpeed file decides, and the length, which may have grown to suit them.

    Then come the reasons, and whether the step is the rule's.
    """
    settings, epoch = merged.settings, stats.epoch
    if isinstance(settings.tokens_per_step, int):
        return max(1, round(settings.tokens_per_step / epoch.max_seq_len)), length, [], False
    if merged.rows_per_step or not batch.step_is_auto(merged.file, settings):
        return merged.rows_per_step, length, [], False

    unsuited = batch.DEFAULT_ROWS_PER_STEP, "--steps gives no length to suit the batch size to; --tokens does"
    rows, reason = sizing.automatic_rows(defaults, epoch, length) or unsuited
    epochs = sizing.automatic_epochs(defaults.stage, epoch.steps(rows), stats.distinct_share)
    if stats.has_labels:
        return label_rules.rows_for(rows, epoch), length, [reason], True
    if "length" in merged.recipe or epochs == 1:
        return rows, length, [reason], True
    too_few = f"the run has {epochs} epochs, since one has too few steps to learn ({epoch.steps(rows)})"
    return rows, Length(epochs, "epochs"), [reason, too_few], True


def _other_settings(settings: RunSettings, method: Method, has_labels: bool) -> RunSettings:
    usual = label_rules.GRAD_NORM_WARNING if has_labels else method.objective.grad_norm_warning
    threshold = settings.grad_norm_warning or usual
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
