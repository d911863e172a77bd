"""What a run is about to do: as a few lines for the user, and in full for run.json."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from minimind_ds import __version__
from minimind_ds.config.batch import BatchSize
from minimind_ds.config.kinds import KINDS
from minimind_ds.config.precision import low_precision_sum_warning
from minimind_ds.config.stages import FINE_TUNING
from minimind_ds.model.transformer import ComputePath
from minimind_ds.train.data import Source
from minimind_ds.train.run_spec import RunSpec

MANY_PASSES = 10


@dataclass(frozen=True)
class Overview:
    """A run's specification, and what the warm-up made of it."""

    spec: RunSpec
    size: BatchSize
    checkpointing: bool
    path: ComputePath
    device_name: str
    last_step: int

    def summary(self) -> dict[str, str]:
        """The first screen, by topic."""
        shape, job = self.spec.start.shape, self.spec.job
        schedule, recipe = job.schedule, job.schedule.recipe
        model = f"{shape.parameters:,} parameters, {shape.layers} layers, vocabulary {shape.vocab_size:,}"
        if shape.experts:
            model += f", {shape.experts.active} of {shape.experts.count} experts ({shape.active_parameters:,} active)"
        if self.spec.settings.init_from:
            model += f", from {self.spec.settings.init_from}"
        if lora := job.method.lora:
            model += f"\nonly adapters are trained: {job.footprint.trainable:,} parameters, {lora}"
        about = "" if recipe.length_unit == "steps" else "about "
        engine = f"ZeRO-{job.stage} on {self.device_name}, {job.precision}, {self.path.describe()}"
        if self.checkpointing:
            engine += ", gradient checkpointing"
        if self.spec.file.offloads_optimizer:
            engine += ", offload"
        step = "a row for each prompt" if self.spec.rewards.names else f"{schedule.tokens_per_step:,} positions"
        lines = {
            "run": self._run_line(),
            "model": model,
            "data": self._data_lines(),
            "batch": f"{self.size.describe()}; {job.batching}, {step}",
            "recipe": f"{recipe.optimizer}, rate {schedule.peak_rate:.3g}, {recipe.schedule}, "
            f"{recipe.warmup_steps} warm-up steps of {about}{self.last_step:,}",
            "why": "\n".join(job.reasons),
            "engine": engine,
        }
        return {topic: line for topic, line in lines.items() if line}

    def _run_line(self) -> str:
        """The stage and the objective."""
        settings, method = self.spec.settings, self.spec.job.method
        details = {
            "next token": "",
            "DPO": f", by DPO: beta {method.dpo_beta:g}, on the {method.dpo_loss} of a reply's log-probabilities",
            "distillation": f", by distillation from {settings.teacher}: weight {method.distill_weight:g}, "
            f"temperature {method.distill_temperature:g}",
            "GRPO": f", by GRPO for {' + '.join(settings.reward)}: {method.group_size} replies a prompt, of up to "
            f"{method.max_new_tokens} tokens, temperature {method.temperature:g}, KL weight {method.kl_weight:g}",
        }
        return self.spec.job.training_stage.name + details[method.objective]

    def _data_lines(self) -> str:
        """One for each source."""
        data, lines = self.spec.data, []
        for source in data.sources:
            held_out = source.held_out if data.mixed_sources else data.valid
            line = f"{source.train.count:,} {KINDS[source.train.kind].examples_name}"
            if source.train.kind != "prompts":
                line += f", {source.train.targets:,} target tokens"
            held_out_name = KINDS[(held_out or source.train).kind].examples_name
            line += f"; {held_out.count if held_out else 0:,} {held_out_name} held out"
            if data.mixed_sources:
                line = f"{source.name}: {source.share * 100:.3g}%, seen {self._passes(source):.3g} times; {line}"
            lines.append(line)
        return "\n".join(lines)

    def _passes(self, source: Source) -> float:
        """How often the whole run goes through a source of a mixture."""
        return self.spec.job.schedule.total_targets * self.spec.data.target_share(source) / source.train.targets

    def warnings(self) -> list[str]:
        """Of the data and the settings."""
        job = self.spec.job
        repeats = [
            f"{source.name} is seen {self._passes(source):.0f} times, so the model may learn it by heart"
            for source in self.spec.data.mixed_sources
            if self._passes(source) > MANY_PASSES
        ]
        low_precision = low_precision_sum_warning(self.spec.file, job.precision, self.size.accumulation_steps)
        others = [low_precision, self._no_base_warning(), *self.spec.start.warnings(self.spec.data.longest_segment)]
        return [*self.spec.data.notes, *repeats, *job.warnings, *filter(None, others)]

    def _no_base_warning(self) -> str | None:
        if self.spec.job.training_stage is not FINE_TUNING or self.spec.start.base_digest:
            return None
        return (
            "there is no --init-from, so this fine-tunes random weights, which learn little from conversations alone. "
            "Name a pretrained model as --init-from, with another --out."
        )

    def for_run_json(self, engine_config: dict[str, Any]) -> dict[str, Any]:
        """With the config that DeepSpeed was given."""
        spec, job = self.spec, self.spec.job
        settled = {
            **asdict(job.schedule.recipe),
            **job.method.options(),
            "recipe_version": job.schedule.recipe.version,
            "seed": spec.sampler.seed,
            "max_seq_len": job.max_seq_len,
            "tokens_per_step": job.schedule.tokens_per_step,
            "micro_batch_size": self.size.micro_batch_size,
            "accumulation_steps": self.size.accumulation_steps,
            "precision": job.precision,
            "compile": self.path.compiled,
            "gradient_checkpointing": self.checkpointing,
        }
        return {
            "summary": self.summary(),
            "objective": job.method.objective,
            "settings": spec.settings.model_dump(mode="json") | settled,
            "flags": spec.settings.model_dump(mode="json", exclude_unset=True),
            "directory": str(Path.cwd()),
            "deepspeed_config": engine_config,
            "model": spec.start.shape.to_dict(),
            "trainable_parameters": job.footprint.trainable,
            "ranks": self.size.ranks,
            "device": self.device_name,
            "not_trained": spec.data.not_trained,
            "data_fingerprint": spec.data.fingerprint,
            "valid_fingerprint": spec.data.valid_fingerprint,
            "tokenizer_fingerprint": spec.start.tokenizer.fingerprint,
            "versions": {"minimind-ds": __version__, **{name: version(name) for name in ("torch", "deepspeed")}},
        }
