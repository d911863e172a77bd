"""What a run is about to do: as a few lines for the user, and in full for run.json."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from minimind_ds import __version__
from minimind_ds.config.batch import IGNORE, BatchSize
from minimind_ds.config.kinds import KINDS
from minimind_ds.config.units import counted, show_count
from minimind_ds.data.sample.examples import Readable
from minimind_ds.data.sample.packing import each_piece
from minimind_ds.data.sample.sampler import Position
from minimind_ds.model.transformer import ComputePath
from minimind_ds.recipe.recipe import Recipe
from minimind_ds.runs.compression import Choice
from minimind_ds.runs.data import Source
from minimind_ds.runs.spec import RunSpec
from minimind_ds.zero.precision import low_precision_sum_warning

MANY_PASSES = 10
SAMPLED_ROWS = 32


@dataclass(frozen=True)
class Overview:
    """A run's specification, and what the warm-up made of it."""

    spec: RunSpec
    size: BatchSize
    checkpointing: bool
    path: ComputePath
    device_name: str
    last_step: int
    steps_done: int
    compression: Choice

    def summary(self) -> dict[str, str]:
        """The first screen, by topic."""
        job, config, shape = self.spec.job, self.spec.config, self.spec.config.shape
        schedule, recipe = job.schedule, job.schedule.recipe
        model = f"{shape.parameters:,} parameters, {shape.layers} layers, vocabulary {shape.vocab_size:,}"
        if self.spec.start.tokenizer.size < shape.vocab_size:
            model += f" (the tokenizer uses {self.spec.start.tokenizer.size:,})"
        if shape.experts:
            model += f", {shape.experts.active} of {shape.experts.count} experts ({shape.active_parameters:,} active)"
        if config.settings.init_from:
            model += f", from {config.settings.init_from}"
        if shape.code:
            model += f"\nchanged by {config.settings.model_code}: {shape.code.added_parameters:+,} parameters"
        if lora := job.method.lora:
            model += f"\nonly adapters are trained: {job.memory_estimate.trainable:,} parameters, {lora}"
        about = "" if recipe.length_unit == "steps" else "about "
        warm_up = counted(recipe.warmup_steps, "warm-up steps")
        engine = f"ZeRO-{config.zero_stage} on {self.device_name}, {config.precision}, {self.path.describe()}"
        if self.checkpointing:
            engine += ", gradient checkpointing"
        if job.memory_estimate.offload:
            engine += ", offload"
        layout = config.settings.batching + (
            "" if job.method.objective.reply_budget else f", {schedule.tokens_per_step:,} positions"
        )
        rate = f"{schedule.peak_rate:.3g}"
        if (highest := schedule.highest_rate_after(self.steps_done)) < 0.99 * schedule.peak_rate:
            rate = f"{highest:.3g} at most{' from here on' if self.steps_done else ''}"
        lines = {
            "run": config.stage + job.method.objective.describe(),
            "model": model,
            "data": self._data_lines(),
            "batch": f"{self.size.describe()}; {layout}",
            "recipe": f"{recipe.optimizer}, learning rate {rate}, {recipe.schedule}, "
            f"{warm_up} of {about}{self.last_step:,}",
            "extras": self._extras(),
            "why": "\n".join(job.reasons),
            "engine": engine,
            "link": self.compression.describe(),
        }
        return {topic: line for topic, line in lines.items() if line}

    def _extras(self) -> str:
        """Returns what the recipe has beyond the usual, as the flags that would state it."""
        recipe = self.spec.config.recipe
        early = f" for the first {show_count(recipe.early_tokens)} tokens" if recipe.early_tokens else ""
        extras = {
            f"--weight-decay {recipe.weight_decay:g}": recipe.weight_decay != Recipe.weight_decay,
            f"less of that rate on data whose loss is under {recipe.full_rate_loss:g} already": recipe.full_rate_loss,
            f"--dropout {recipe.dropout:g}": recipe.dropout,
            "--average-weights: the model is an average of its steps' weights": recipe.average_weights,
            f"--fragment-length {recipe.fragment_length}{early}": recipe.fragment_length,
            f"--bpe-dropout {recipe.bpe_dropout:g}{early}": recipe.bpe_dropout,
            f"--word-dropout {recipe.word_dropout:g}": recipe.word_dropout,
        }
        return "\n".join(words for words, is_used in extras.items() if is_used)

    def _data_lines(self) -> str:
        """Returns one for each source."""
        data, lines = self.spec.data, []
        for source in data.sources:
            held_out = source.held_out if data.mixed_sources else data.valid
            line = counted(source.train.count, KINDS[source.train.kind].examples_name)
            if isinstance(source.train, Readable):
                line += f", {source.train.targets:,} target tokens"
            if rows := data.labelled_rows:
                line += f", {len(rows.table.names):,} labels"
            held_out_name = KINDS[(held_out or source.train).kind].examples_name
            line += f"; {counted(held_out.count if held_out else 0, held_out_name)} for validation"
            if data.mixed_sources:
                line = f"{source.name}: {source.share * 100:.3g}%, seen {self._passes(source):.3g} times; {line}"
            lines.append(line)
        return "\n".join(lines)

    def _passes(self, source: Source) -> float:
        """How often the whole run goes through a source of a mixture."""
        return self.spec.job.schedule.total_targets * self.spec.data.target_share(source) / source.train.targets

    def warnings(self) -> list[str]:
        """Returns those of the data and the settings."""
        job, config = self.spec.job, self.spec.config
        repeats = [
            f"{source.name} is seen {passes:.0f} times, with its copies, so the model may learn it by heart"
            for source in self.spec.data.mixed_sources
            if (passes := self._passes(source) / source.distinct_share) > MANY_PASSES
        ]
        low_precision = low_precision_sum_warning(config.file, config.precision, self.size.accumulation_steps)
        others = [low_precision, self._no_base_warning(), self._bytes_warning(), *self.spec.start.warnings()]
        return [*self.spec.data.warnings, *repeats, *job.warnings, *filter(None, others)]

    def _bytes_warning(self) -> str | None:
        """Only for --init-from, since a new model's tokenizer is made for its data."""
        if not self.spec.start.base_digest or self.steps_done or self.spec.job.method.objective.reply_budget:
            return None
        step = next(iter(self.spec.sampler.steps(Position(), SAMPLED_ROWS)))
        segments = [segment for piece in each_piece(step.pieces) for segment in step.readable.read(piece)]
        counts = Counter(token for one in segments for token in one.targets[one.targets != IGNORE].tolist())
        is_part = self.spec.start.tokenizer.is_part_of_a_character
        share = sum(count for token, count in counts.items() if is_part(token)) / max(1, counts.total())
        if share <= 0.5:
            return None
        more = "A greater --add-tokens" if self.spec.config.settings.add_tokens else "--add-tokens 512, or more,"
        return (
            f"{share:.0%} of this data's tokens are bytes of characters that the tokenizer lacks, which the model "
            f"learns slowly. {more} gives the common ones tokens of their own; use it with another --out."
        )

    def _no_base_warning(self) -> str | None:
        settings = self.spec.config.settings
        if (
            self.spec.data.main_kind != "chat"
            or self.spec.data.labelled_rows
            or self.spec.start.base_digest
            or settings.data_weights
            or settings.teacher
        ):
            return None
        return (
            "there is no --init-from, so this trains random weights, which will know only what these conversations "
            "hold. That can do for one narrow task. To fine-tune, name a pretrained model as --init-from, "
            "with another --out."
        )

    def for_run_json(self, engine_config: dict[str, Any]) -> dict[str, Any]:
        """Returns the record, with the config that DeepSpeed was given."""
        spec, job, config = self.spec, self.spec.job, self.spec.config
        on_this_machine = {
            "tokens_per_step": config.tokens_per_step,
            "micro_batch_size": self.size.micro_batch_size,
            "accumulation_steps": self.size.accumulation_steps,
            "precision": config.precision,
            "compression": self.compression.level or "none",
            "compile": self.path.compiled,
            "matmul": "int8" if self.path.int8 else "plain",
            "gradient_checkpointing": self.checkpointing,
        }
        return {
            "summary": self.summary(),
            "objective": job.method.objective.name,
            "objective_options": job.method.objective.options(),
            "charts": job.method.objective.charts,
            "held_out_examples": sum(one.count for one in spec.data.held_out_sets),
            "config": config.model_dump(mode="json"),
            "settings": config.flat() | on_this_machine,
            "directory": config.directory,
            "deepspeed_config": engine_config,
            "model": spec.start.shape.to_dict(),
            "trainable_parameters": job.memory_estimate.trainable,
            "ranks": self.size.ranks,
            "device": self.device_name,
            "not_trained": spec.data.not_trained,
            "data_fingerprint": spec.data.fingerprint,
            "valid_fingerprint": spec.data.valid_fingerprint,
            "tokenizer_fingerprint": spec.start.tokenizer.fingerprint,
            "versions": {"minimind-ds": __version__, **{name: version(name) for name in ("torch", "deepspeed")}},
        }
