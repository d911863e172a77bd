"""Every setting of a run, declared once. The command line is made from these models."""

from __future__ import annotations

import codecs
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from minimind_ds.config.field_template import field_names
from minimind_ds.config.lora import Projection
from minimind_ds.config.settings_file import flags_of_run, read_flags
from minimind_ds.config.units import Count, CountOrAuto, Memory, Seconds, Weights, parse_weights
from minimind_ds.run_files import RUN

Batching = Literal["packed", "bucketed", "padded"]
OptimizerName = Literal["adamw", "muon"]
ScheduleName = Literal["cosine", "linear", "wsd", "constant"]
RateScaling = Literal["none", "linear", "sqrt"]
PrecisionFlag = Literal["auto", "bf16", "fp16", "fp32"]
MIN_DATA_SHARE = 1e-12
# Each group sets one thing.
RIVALS = (("steps", "epochs", "tokens"), ("accumulation_steps", "tokens_per_step"))
WAYS_TO_READ = ("text_field", "text_template", "prompt_template")
# The flag that chooses a way of training, and those that mean nothing without it.
DEPENDENTS = {
    "lora_rank": ("lora_alpha", "lora_targets"),
    "teacher": ("distill_weight", "distill_temperature"),
    "reward": ("group_size", "max_new_tokens", "temperature", "kl_weight", "thinking", "tools"),
}


def _text(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value


def _several(value: Any) -> Any:
    return [value] if isinstance(value, str | Path) else value


def _whole_if_possible(value: float) -> float:
    return int(value) if value.is_integer() else value


# A path, a glob or a hub name: Python callers may pass a Path.
Name = Annotated[str, BeforeValidator(_text)]
Names = Annotated[list[Name], BeforeValidator(_several)]


class Settings(BaseModel):
    """The base of every command's flags. A field's docstring is its help."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)

    def is_changed(self, name: str) -> bool:
        """Whether that setting is not at its default."""
        return bool(getattr(self, name) != type(self).model_fields[name].get_default(call_default_factory=True))


class ReadSettings(Settings):
    """How files are read."""

    text_field: str | None = None
    """The key or column that holds the text. By default the kind of record is detected."""
    text_template: str | None = None
    """Build each text from a record's fields, such as '{title}\\n{body}'."""
    prompt_template: str | None = None
    """Build a question from a record's fields. Fine-tuning needs --reply-template with it."""
    reply_template: str | None = None
    """Build the answer to that question."""
    text_split: Literal["line", "paragraph", "file"] = "line"
    """What one document is in a plain text file."""
    encoding: str | None = None
    """The encoding of files that are neither UTF-8 nor marked by a BOM, such as gbk."""
    skip_bad: bool = False
    """Count bad records and go on."""
    split_markers: bool = True
    """Take <s>...</s> and <|im_start|>...<|im_end|> around a text as document boundaries."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        if name is None:
            return None
        try:
            "".encode(name)
            codec = codecs.lookup(name).name
        except LookupError:
            raise ValueError(f"unknown encoding {name!r}; try gbk, big5 or cp1252") from None
        # Files called GBK often hold characters that only its superset has.
        return "gb18030" if codec in ("gbk", "gb2312") else codec

    @field_validator("text_template", "prompt_template", "reply_template")
    @classmethod
    def _names_a_field(cls, template: str | None) -> str | None:
        if template is not None and not field_names(template):
            raise ValueError("it names no field; write one in braces, such as {text}")
        return template

    @model_validator(mode="after")
    def _one_way_to_read(self) -> ReadSettings:
        # For prompts, each is of use alone: one builds the question, the other the right answer.
        if (self.prompt_template is None) != (self.reply_template is None) and not self.reads_prompts:
            raise ValueError("--prompt-template and --reply-template go together")
        ways = [flag_name(name) for name in WAYS_TO_READ if getattr(self, name)]
        if len(ways) > 1:
            raise ValueError(f"{' and '.join(ways)} both say what to read; give one of them")
        return self

    @property
    def reads_prompts(self) -> bool:
        """Whether the records await their replies."""
        return bool(getattr(self, "reward", None))

    @property
    def named_fields(self) -> list[str]:
        """The fields of a record that these flags name."""
        templates = filter(None, (self.text_template, self.prompt_template, self.reply_template))
        return [self.text_field] if self.text_field else [name for one in templates for name in field_names(one)]

    def reading(self) -> ReadSettings:
        """Only these settings, without a subclass's."""
        return ReadSettings.model_construct(**{name: getattr(self, name) for name in ReadSettings.model_fields})


class CacheSettings(ReadSettings):
    """How files are read, and where their tokens are kept."""

    cache_dir: Path | None = None
    """Where token stores are kept. Default: ~/.cache/minimind-ds."""


class EpisodeSettings(Settings):
    """How a prompt is answered and how that is judged, in `train`, `generate` and `eval` alike."""

    reward: Names = Field(default_factory=list)
    """What a reply is worth, as the sum of these: answer, think, no-repetition, length:MIN-MAX, FILE.py:FUNCTION."""
    reward_weights: Annotated[list[float], BeforeValidator(parse_weights)] = Field(default_factory=list)
    """One for each --reward. Default: 1 each."""
    tools: Names = Field(default_factory=list)
    """What the model may call: calculator, FILE.py:FUNCTION, or FILE.py for all of its public functions."""
    max_turns: Annotated[int, Field(ge=1, le=100)] | None = None
    """With --tools: the most turns that the model takes, its final answer included. Default: 4."""
    tool_timeout: Seconds | None = None
    """A tool that takes longer gives the model an error. Default: 10s."""
    thinking: bool | None = None
    """Set the chat template's switch for thoughts. Default: as the template has it."""

    @model_validator(mode="after")
    def _all_have_an_effect(self) -> EpisodeSettings:
        if self.reward_weights and len(self.reward_weights) != len(self.reward):
            raise ValueError(
                f"--reward has {len(self.reward)} entries and --reward-weights {len(self.reward_weights)}. "
                "Give one weight for each reward."
            )
        for name in ("max_turns", "tool_timeout"):
            if getattr(self, name) and not self.tools:
                raise ValueError(f"{flag_name(name)} has no effect without --tools")
        return self


class MethodSettings(EpisodeSettings):
    """LoRA, and the objectives other than next-token prediction. Each objective has its own defaults."""

    lora_rank: Annotated[int, Field(ge=1, le=1024)] | None = None
    """Train only LoRA adapters of this rank, such as 16, on the model of --init-from."""
    lora_alpha: PositiveFloat | None = None
    """The adapters are scaled by alpha / rank. Default: twice the rank."""
    lora_targets: Annotated[list[Projection], BeforeValidator(_several)] = Field(default_factory=list)
    """The projections that get adapters. Default: all seven."""
    dpo_beta: PositiveFloat | None = None
    """For preference pairs: higher keeps the model nearer to --init-from. Default: 0.1."""
    dpo_loss: Literal["sum", "mean"] | None = None
    """Whether a reply's log-probabilities are summed (default) or averaged."""
    dpo_sft_weight: NonNegativeFloat | None = None
    """Add this much of the chosen replies' cross-entropy to DPO's loss, so that they stay likely. Default: 1."""
    teacher: Name | None = None
    """Distil from this model, which must have the same tokenizer."""
    distill_weight: Annotated[float, Field(ge=0, le=1)] | None = None
    """The teacher's share of the loss. Default: 0.5."""
    distill_temperature: PositiveFloat | None = None
    """Softens both models' distributions. Default: 1.5."""
    reward: Names = Field(default_factory=list)
    """Train by GRPO for the sum of these: answer, think, no-repetition, length:MIN-MAX, FILE.py:FUNCTION."""
    group_size: Annotated[int, Field(ge=2, le=256)] | None = None
    """Replies sampled for each prompt. Default: 8."""
    max_new_tokens: Annotated[int, Field(ge=1, le=65536)] | None = None
    """The longest reply that is sampled. Default: 256."""
    temperature: Annotated[float, Field(ge=0.01, le=100)] | None = None
    """GRPO's sampling temperature. Default: 1."""
    kl_weight: NonNegativeFloat | None = None
    """GRPO's KL penalty, which keeps the model near --init-from. Default: 0."""

    @model_validator(mode="after")
    def _one_method(self) -> MethodSettings:
        for chooser, dependents in DEPENDENTS.items():
            for name in dependents:
                if getattr(self, name) not in (None, []) and not getattr(self, chooser):
                    raise ValueError(f"{flag_name(name)} has no effect without {flag_name(chooser)}")
        if self.teacher and self.reward:
            raise ValueError("--teacher and --reward choose different objectives; train them in separate runs")
        return self


class JobSettings(MethodSettings, CacheSettings):
    """What `train` and `plan` share. None leaves the choice to the JSON, the checkpoint or the recipe."""

    settings: Path | None = None
    """Take flags from a TOML, YAML or JSON file, or from a run folder. Flags given here beat them."""
    deepspeed_config: Name = "zero2_auto.json"
    """A DeepSpeed JSON file, or the name of a shipped one."""
    data: Names = Field(default_factory=list)
    """Training data: files, folders, globs, or one prepared store."""
    data_weights: Weights = Field(default_factory=list)
    """Each --data entry's share of the target tokens or of the pairs, such as 0.8 0.2. A small source repeats."""
    valid: Names = Field(default_factory=list)
    """The validation set. Default: a small part of --data, which is then held out of training."""
    model: Name | None = None
    """26m (default), 64m, 104m, 145m-moe, 198m-moe, demo, tiny, tiny-moe, or a config.json."""
    init_from: Name | None = None
    """Start from a run folder, model folder, hub name or upstream .pth."""
    tokenizer: Name | None = None
    """A SentencePiece .model, a tokenizer.json, their folder or a hub name. Else one is trained."""
    steps: Count | None = None
    """Length of the run in optimizer steps."""
    epochs: Annotated[float, Field(gt=0), AfterValidator(_whole_if_possible)] | None = None
    """Length of the run in passes over the data, such as 0.5 or 3. Default: 1, and more for a small fine-tune."""
    tokens: Count | None = None
    """Length of the run in target tokens, such as 1B."""
    micro_batch_size: CountOrAuto | None = None
    """The most rows (sequences) that one GPU computes at once. auto takes as many as fit."""
    accumulation_steps: PositiveInt | None = None
    """Gradient accumulation: the micro-batches that each GPU adds up in a step."""
    tokens_per_step: CountOrAuto | None = None
    """The total batch size, in tokens. It sets gradient accumulation. auto grows with the run's length."""
    max_seq_len: Annotated[int, Field(ge=8, le=131072)] | None = None
    """The sequence length. Default: 512 for text, 1024 for conversations, 2048 for pairs, or that of --init-from."""
    batching: Batching = "packed"
    """How a step's documents are laid out. The update is the same."""
    precision: PrecisionFlag | None = None
    """Default: what the DeepSpeed config says, if the device supports it."""
    gradient_checkpointing: bool = False
    """Recompute activations in the backward pass, to save memory."""
    optimizer: OptimizerName | None = None
    """Default: muon for text; in later stages the optimizer that pretrained the model, or else adamw."""
    lr: PositiveFloat | None = None
    """Peak learning rate, on AdamW's scale for both optimizers. Default: chosen for the stage and the model."""
    weight_decay: NonNegativeFloat | None = None
    """Decoupled decay of all weights but the norms'. Default: 0.1."""
    schedule: ScheduleName | None = None
    """How the learning rate changes after the warm-up. Default: wsd, which holds it and then lets it fall to 0."""
    decay_share: Annotated[float, Field(gt=0, le=1)] | None = None
    """The last part of the run, in which wsd's learning rate falls. Default: 0.4, and up to 0.7 in long pretraining."""
    warmup_steps: NonNegativeInt | None = None
    """Steps over which the learning rate rises to its peak. Default: 2% to 10% of the run, by the stage."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    """Seeds the weights and the order of the data. Default: 0."""
    recipe_version: Annotated[int, Field(ge=1, le=3)] | None = None
    """Only to repeat an old result: 1 or 2 has the defaults and the order of the data of that release."""
    lr_scaling: RateScaling | None = None
    """Scale the learning rate with the batch size. Default: none."""
    lr_reference_tokens: Count | None = None
    """The batch size, in tokens, at which --lr-scaling leaves --lr as it is."""
    price_per_hour: PositiveFloat | None = None
    """What the whole job costs an hour, for a cost estimate."""

    @model_validator(mode="before")
    @classmethod
    def _over_saved_flags(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if given.get("settings"):
            saved = read_flags(Path(given["settings"]), TrainSettings.model_fields)
            given = cls._merged(given, saved)
        if not given.get("data") and isinstance(given.get("out"), str | Path):
            if not Path(given["out"], RUN).is_file():
                raise ValueError(f"--data is required, since {given['out']} holds no run to resume")
            given = cls._merged(given, flags_of_run(Path(given["out"]), cls.model_fields))
        return given

    @classmethod
    def _merged(cls, given: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
        """A flag also replaces the saved ones that set the same thing."""
        replaced: set[str] = set()
        # A mixture's files may lie elsewhere now, and keep their weights. One source alone is no mixture.
        if "data" in given and not all(len(_several(flags.get("data") or [])) > 1 for flags in (given, saved)):
            replaced.add("data_weights")
        for rivals in (*RIVALS, (*WAYS_TO_READ, "reply_template")):
            if any(given.get(name) is not None for name in rivals):
                replaced.update(rivals)
        return {name: saved[name] for name in saved if name in cls.model_fields and name not in replaced} | given

    @property
    def data_shares(self) -> list[float]:
        """--data-weights, adding up to 1. They are rounded, so that 8 2 is the same as 0.8 0.2."""
        weights = [weight / max(self.data_weights) for weight in self.data_weights]  # their own sum could overflow
        return [float(f"{weight / sum(weights):.9g}") for weight in weights]

    @model_validator(mode="after")
    def _one_weight_a_source(self) -> JobSettings:
        if self.data_weights and len(self.data_weights) != len(self.data):
            raise ValueError(
                f"--data has {len(self.data)} entries and --data-weights {len(self.data_weights)}. "
                "Give one weight for each entry, and quote a glob so that it stays one entry."
            )
        if min(self.data_shares, default=1) < MIN_DATA_SHARE:
            raise ValueError(
                f"--data-weights {min(self.data_weights):g} is too small beside the others to ever be drawn"
            )
        return self

    @model_validator(mode="after")
    def _prompts_have_no_tokens(self) -> JobSettings:
        if self.reward and self.tokens:
            raise ValueError("with --reward the replies' lengths are not known beforehand; give --steps or --epochs")
        if self.reward and self.data_weights:
            raise ValueError("--data-weights shares out target tokens, which prompts do not have; leave it out")
        return self

    @model_validator(mode="after")
    def _no_rivals(self) -> JobSettings:
        problems = []
        for rivals in RIVALS:
            given = [flag_name(name) for name in rivals if getattr(self, name) is not None]
            if len(given) > 1:
                problems.append(f"{' and '.join(given)} set the same thing; give one of them")
        if self.micro_batch_size == "auto" and self.accumulation_steps:
            problems.append(
                "--micro-batch-size auto with --accumulation-steps would make the step depend on the device; "
                "give --tokens-per-step"
            )
        if problems:
            raise ValueError("; ".join(problems))
        return self


class TrainSettings(JobSettings):
    """Train on text, conversations, preference pairs or prompts. The same command again resumes."""

    data: Names = Field(min_length=1)
    """Training data: files, folders, globs, or one prepared store."""
    out: Path
    """The run folder. Given alone, it resumes that run."""
    resume: Literal["auto", "require"] = "auto"
    """`require` fails if there is no checkpoint to resume from."""
    stop_after: Count | None = None
    """Save and stop at this step, leaving the schedule as it is."""
    time_limit: Seconds | None = None
    """Save and stop before this much time has passed, such as 2h."""
    compile: bool = True
    """Compile the model's blocks with torch.compile."""
    save_every: Count | None = None
    """Steps between checkpoints. Default: every 10 minutes."""
    eval_every: Count | None = None
    """Steps between evaluations on the validation set. Default: a tenth of the run, at least 200."""
    memory_limit: Memory = 0.8
    """The most memory to use, such as 0.8 or 6GB. Above it the micro-batch is halved."""
    divergence_guard: bool = True
    """Roll a diverging run back, and refuse to end with a model that has blown up."""
    grad_norm_warning: PositiveFloat = 10.0
    """Warn when the gradient norm, before clipping, is above this. For DPO the default is 100."""
    target_perplexity: Annotated[float, Field(gt=1)] | None = None
    """Report when the held-out perplexity first falls to this."""
    stop_at_target: bool = False
    """End the run at --target-perplexity."""
    report_to: Annotated[list[Literal["tensorboard", "wandb", "swanlab", "none"]], BeforeValidator(_several)] = [
        "tensorboard"
    ]
    """Where curves go besides metrics.jsonl."""

    @model_validator(mode="after")
    def _target_given(self) -> TrainSettings:
        if self.stop_at_target and self.target_perplexity is None:
            raise ValueError("--stop-at-target needs --target-perplexity")
        return self


def flag_name(field: str) -> str:
    """A field's name on the command line."""
    return "--" + field.replace("_", "-")
