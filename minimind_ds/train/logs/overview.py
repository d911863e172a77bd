"""What a run is about to do: as a few lines for the user, and in full for run.json."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import Any

from minimind_ds import __version__
from minimind_ds.config.batch import BatchSize
from minimind_ds.config.kinds import KINDS
from minimind_ds.config.precision import low_precision_sum_warning
from minimind_ds.model.transformer import ComputePath
from minimind_ds.train.run_spec import RunSpec


@dataclass(frozen=True)
class Overview:
    """A run's specification, and what the warm-up made of it."""

    spec: RunSpec
    size: BatchSize
    checkpointing: bool
    path: ComputePath
    device_name: str

    def summary(self) -> dict[str, str]:
        """The first screen, by topic."""
        shape, data, job = self.spec.start.shape, self.spec.data, self.spec.job
        schedule, recipe = job.schedule, job.schedule.recipe
        model = f"{shape.parameters:,} parameters, {shape.layers} layers, vocabulary {shape.vocab_size:,}"
        if self.spec.settings.init_from:
            model += f", from {self.spec.settings.init_from}"
        about = "" if recipe.length_unit == "steps" else "about "
        engine = f"ZeRO-{job.stage} on {self.device_name}, {job.precision}, {self.path.describe()}"
        if self.checkpointing:
            engine += ", gradient checkpointing"
        if self.spec.file.offloads_optimizer:
            engine += ", offload"
        return {
            "model": model,
            "data": f"{data.train.count:,} {KINDS[data.train.kind].examples_name}, "
            f"{data.train.targets:,} target tokens; {data.valid.targets if data.valid else 0:,} held out",
            "batch": f"{self.size.describe()}; {job.batching}, {schedule.tokens_per_step:,} positions",
            "recipe": f"{recipe.optimizer}, rate {schedule.peak_rate:.3g}, {recipe.schedule}, "
            f"{recipe.warmup_steps} warm-up steps of {about}{schedule.total_steps:,}",
            "engine": engine,
        }

    def warnings(self) -> list[str]:
        """Of the data and the settings."""
        job = self.spec.job
        of_settings = [
            job.schedule.recipe.step_size_warning(job.schedule.tokens_per_step),
            low_precision_sum_warning(self.spec.file, job.precision, self.size.accumulation_steps),
        ]
        return [*self.spec.data.notes, *filter(None, of_settings)]

    def for_run_json(self, engine_config: dict[str, Any]) -> dict[str, Any]:
        """With the config that DeepSpeed was given."""
        spec, job = self.spec, self.spec.job
        settled = {
            **asdict(job.schedule.recipe),
            "seed": spec.sampler.seed,
            "data_order": spec.sampler.order,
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
            "settings": spec.settings.model_dump(mode="json") | settled,
            "deepspeed_config": engine_config,
            "model": spec.start.shape.to_dict(),
            "ranks": self.size.ranks,
            "device": self.device_name,
            "not_trained": spec.data.not_trained,
            "data_fingerprint": spec.data.train.fingerprint,
            "tokenizer_fingerprint": spec.start.tokenizer.fingerprint,
            "versions": {"minimind-ds": __version__, **{name: version(name) for name in ("torch", "deepspeed")}},
        }
