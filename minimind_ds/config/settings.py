"""Every setting of a run, declared once. The command line is made from these models."""

from __future__ import annotations

import codecs
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from minimind_ds.config.addresses import INPUTS, check_address
from minimind_ds.config.field_template import field_names
from minimind_ds.config.lora import Projection
from minimind_ds.config.units import (
    ChanceOrAuto,
    Count,
    CountOrAuto,
    DecayOrAuto,
    EpochsOrAuto,
    Interval,
    LengthOrAuto,
    Memory,
    Seconds,
    Steps,
    Weights,
    parse_weights,
)
from minimind_ds.errors import InputError

Batching = Literal["packed", "bucketed", "padded"]
OptimizerName = Literal["adamw", "muon"]
ScheduleName = Literal["cosine", "linear", "wsd", "constant"]
RateScaling = Literal["none", "linear", "sqrt"]
PrecisionFlag = Literal["auto", "bf16", "fp16", "fp32"]
Model = TypeVar("Model", bound=BaseModel)

MIN_DATA_SHARE = 1e-12
# Each group sets one thing.
RIVALS = (("steps", "epochs", "tokens"), ("accumulation_steps", "tokens_per_step"))
WAYS_TO_READ = ("text_field", "text_template", "prompt_template")
# The flag that chooses a way of training, and those that mean nothing without it.
DEPENDENTS = {
    "lora_rank": ("lora_alpha", "lora_targets"),
    "teacher": ("distill_weight", "distill_temperature"),
    "reward": ("kl_weight",),
}
SAMPLING_FLAGS = ("reward", "group_size", "max_new_tokens", "temperature", "thinking", "tools")


def _text(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value


def _several(value: Any) -> Any:
    return [value] if isinstance(value, str | Path) else value


# A path, a glob or a hub name: Python callers may pass a Path.
Name = Annotated[str, BeforeValidator(_text)]
Names = Annotated[list[Name], BeforeValidator(_several)]


class Settings(BaseModel):
    """The base of every command's flags. A field's docstring is its help."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, protected_namespaces=()
    )

    # Whether other sources may fill the gaps in these flags. Then `runs/merge.py` looks for conflicts, afterwards.
    is_merged_later: ClassVar[bool] = False
    writes_to_buckets: ClassVar[bool] = False  # whether --out may be in one

    def conflicts(self) -> Iterator[str]:
        """Why the flags do not go together. A subclass adds to those of its bases."""
        yield from ()

    @model_validator(mode="after")
    def _go_together(self) -> Settings:
        if not self.is_merged_later and (conflict := next(self.conflicts(), None)):
            raise ValueError(conflict)
        return self

    def inputs(self) -> list[str | Path]:
        """What the command is told to read. Nothing that it writes may be less private."""
        values = (getattr(self, name, None) for name in INPUTS)
        return [one for value in values for one in (value if isinstance(value, list) else [value]) if one]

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
    text_split: Literal["auto", "line", "paragraph", "file"] = "auto"
    """What one document is in a plain text file. auto goes by its separators, its ending and its empty lines."""
    encoding: str | None = None
    """The encoding of all text files, such as gbk. UTF-8 and UTF-16 need none."""
    skip_bad: bool = False
    """Count bad records and go on, also if many are flawed or too long for a row."""
    split_markers: bool = True
    """Take <|endoftext|>, and <s>...</s> or <|im_start|>...<|im_end|> around a text, as document boundaries."""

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
        return "utf-8-sig" if codec == "utf-8" else codec  # such files often begin with a byte order mark

    @field_validator("text_template", "prompt_template", "reply_template")
    @classmethod
    def _names_a_field(cls, template: str | None) -> str | None:
        if template is not None and not field_names(template):
            raise ValueError("it names no field; write one in braces, such as {text}")
        return template

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        # For prompts, each is of use alone: one builds the question, the other the right answer.
        if (self.prompt_template is None) != (self.reply_template is None) and not self.reads_prompts:
            yield "--prompt-template and --reply-template go together"
        if len(ways := [flag_name(name) for name in WAYS_TO_READ if getattr(self, name)]) > 1:
            yield f"{' and '.join(ways)} both say what to read; give one of them"

    @property
    def reads_prompts(self) -> bool:
        """Whether the records await their replies."""
        return bool(getattr(self, "reward", None) or (getattr(self, "teacher", None) and not self.reply_template))

    @property
    def named_fields(self) -> list[str]:
        """The fields of a record that these flags name."""
        templates = filter(None, (self.text_template, self.prompt_template, self.reply_template))
        return [self.text_field] if self.text_field else [name for one in templates for name in field_names(one)]

    def reading(self) -> ReadSettings:
        """Returns only these settings, without a subclass's."""
        return ReadSettings.model_construct(**{name: getattr(self, name) for name in ReadSettings.model_fields})


class CacheSettings(ReadSettings):
    """How files are read, and where their tokens are kept."""

    cache_dir: Path | None = None
    """Where token stores are kept, and the working folder of a run in a bucket. Default: ~/.cache/minimind-ds."""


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

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if self.reward_weights and len(self.reward_weights) != len(self.reward):
            yield (
                f"--reward has {len(self.reward)} entries and --reward-weights {len(self.reward_weights)}. "
                "Give one weight for each reward."
            )
        for name in ("max_turns", "tool_timeout"):
            if getattr(self, name) and not self.tools:
                yield f"{flag_name(name)} has no effect without --tools"


class MethodSettings(EpisodeSettings):
    """LoRA, and the objectives other than next-token prediction. Each objective has its own defaults."""

    lora_rank: Annotated[int, Field(ge=1, le=1024)] | None = None
    """Train only LoRA adapters of this rank, such as 16, on the model of --init-from."""
    lora_alpha: PositiveFloat | None = None
    """The adapters are scaled by alpha / rank. Default: twice the rank."""
    lora_targets: Annotated[list[Projection], BeforeValidator(_several)] = Field(default_factory=list)
    """The projections that get adapters. Default: all seven."""
    replay_weight: NonNegativeFloat | None = None
    """Hold a fine-tune to --init-from on everyday questions. Default: 1.5 for few, narrow records; 0 is off."""
    dpo_beta: PositiveFloat | None = None
    """For preference pairs: higher keeps the model nearer to --init-from. Default: 0.1."""
    dpo_loss: Literal["sum", "mean"] | None = None
    """Whether a reply's log-probabilities are summed (default) or averaged."""
    dpo_sft_weight: NonNegativeFloat | None = None
    """Add this much of the chosen replies' cross-entropy to DPO's loss, so that they stay likely. Default: 1."""
    teacher: Name | None = None
    """Distil from this model, which must have the same tokenizer. Given prompts, the student writes the replies."""
    distill_weight: Annotated[float, Field(ge=0, le=1)] | None = None
    """The teacher's share of the loss. Default: 0.5."""
    distill_temperature: PositiveFloat | None = None
    """Softens both models' distributions. Default: 1.5."""
    reward: Names = Field(default_factory=list)
    """Train by GRPO for the sum of these: answer, think, no-repetition, length:MIN-MAX, FILE.py:FUNCTION."""
    group_size: Annotated[int, Field(ge=1, le=256)] | None = None
    """Replies sampled for each prompt. Default: 8, and 1 with --teacher alone."""
    max_new_tokens: Annotated[int, Field(ge=1, le=65536)] | None = None
    """The longest reply that is sampled. Default: 256."""
    temperature: Annotated[float, Field(ge=0.01, le=100)] | None = None
    """The sampling temperature. Default: 1."""
    kl_weight: NonNegativeFloat | None = None
    """GRPO's KL penalty, which keeps the model near --init-from. Default: 0."""

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        for chooser, dependents in DEPENDENTS.items():
            for name in dependents:
                if getattr(self, name) not in (None, []) and not getattr(self, chooser):
                    yield f"{flag_name(name)} has no effect without {flag_name(chooser)}"
        if not self.teacher and not self.reward:
            for name in self._sampling_flags:
                yield f"{flag_name(name)} has no effect without --reward or --teacher"
        if self.reward and self.group_size == 1:
            yield "--group-size 1 leaves a reply none to be compared with, so --reward would teach nothing"

    @property
    def _sampling_flags(self) -> list[str]:
        return [name for name in SAMPLING_FLAGS if getattr(self, name) not in (None, [])]

    @property
    def samples_replies(self) -> bool:
        """Whether the flags say that the model writes what it trains on."""
        return bool(self._sampling_flags)


class JobSettings(MethodSettings, CacheSettings):
    """What `train` and `plan` share. A flag that is not given is left to `runs/merge.py`, and then to the defaults."""

    is_merged_later = True

    settings: Path | None = None
    """Take flags from a TOML, YAML or JSON file, or from a run folder. Flags given here beat them."""
    deepspeed_config: Name = "zero2_auto.json"
    """A DeepSpeed JSON file, or the name of a shipped one."""
    data: Names = Field(default_factory=list)
    """Training data: files, folders, globs, or one prepared store; also in a bucket or on a hub."""
    data_weights: Weights = Field(default_factory=list)
    """Each --data entry's share of the target tokens or of the pairs, such as 0.8 0.2. A small source repeats."""
    valid: Names = Field(default_factory=list)
    """The validation set. Default: a small part of --data, which is then held out of training."""
    task: Literal["auto", "chat", "labels"] | None = None
    """With labels, the model always gives one of the data's replies. auto takes that for a column of short names."""
    model: Name | None = None
    """26m (default), 64m, 104m, 145m-moe, 198m-moe, demo, tiny, tiny-moe, or a config.json."""
    hidden_size: Annotated[int, Field(ge=2, le=65536)] | None = None
    """The width, in place of that of --model. The heads' size and the feed-forward width follow it."""
    num_hidden_layers: Annotated[int, Field(ge=1, le=1024)] | None = None
    """The number of layers, in place of that of --model."""
    model_code: Name | None = None
    """A Python file whose modify(model) replaces or adds modules. Every command then needs it for that model."""
    add_tokens: Annotated[int, Field(ge=1, le=100_000)] | None = None
    """With --init-from: learn this many more tokens from --data, such as the characters of another language."""
    init_from: Name | None = None
    """Start from a run folder, model folder, hub name or upstream .pth."""
    tokenizer: Name | None = None
    """A SentencePiece .model, a tokenizer.json, their folder or a hub name. Else one is trained."""
    steps: Steps | None = None
    """Length of the run in optimizer steps."""
    epochs: EpochsOrAuto | None = None
    """Length of the run in passes over the data, such as 0.5 or 3. Default: auto, which is more for less data."""
    tokens: Count | None = None
    """Length of the run in target tokens, such as 1B."""
    micro_batch_size: CountOrAuto | None = None
    """The most rows (sequences) that one GPU computes at once. auto takes as many as fit."""
    accumulation_steps: PositiveInt | None = None
    """Gradient accumulation: the micro-batches that each GPU adds up in a step."""
    tokens_per_step: CountOrAuto | None = None
    """The total batch size, in tokens. It sets gradient accumulation. auto grows with the run's length."""
    max_seq_len: Annotated[int, Field(ge=8, le=131072)] | None = None
    """The sequence length. Default: 512 for text or that of --init-from; for other data, 1024 or more, as it needs."""
    batching: Batching = "packed"
    """How a step's documents are laid out. The update is the same."""
    precision: PrecisionFlag | None = None
    """Default: what the DeepSpeed config says, if the device supports it."""
    compression: Literal["auto", "none", "bf16", "int8", "int4"] | None = None
    """How gradients and updates travel between ranks. Default: auto, which times the link. A fast one gets none."""
    gradient_checkpointing: bool = False
    """Recompute activations in the backward pass, to save memory."""
    optimizer: OptimizerName | None = None
    """Default: muon for text; in later stages the optimizer that pretrained the model, or else adamw."""
    lr: PositiveFloat | None = None
    """Peak learning rate, on AdamW's scale for both optimizers. Default: chosen for the stage and the model."""
    weight_decay: DecayOrAuto | None = None
    """Decoupled decay of all weights but the norms'. Default: auto, which is 0.1, or more for repeated data."""
    dropout: ChanceOrAuto | None = None
    """The chance that a unit of a layer's output is dropped. Default: auto, which is 0, or 0.1 for repeated text."""
    bpe_dropout: ChanceOrAuto | None = None
    """The chance that a token is spelt as shorter ones. Default: auto, which is for repeated text and for labels."""
    word_dropout: ChanceOrAuto | None = None
    """For labels: the chance that a word of a prompt is left out. Default: auto, which is 0: one word may decide."""
    fragment_length: LengthOrAuto | None = None
    """Pretraining reads fragments of this many tokens until near its end. Default: auto, mostly 128. 0 is off."""
    average_weights: bool | None = None
    """End on an average of all steps' weights. Default: only for labels that random weights meet 10 times or more."""
    schedule: ScheduleName | None = None
    """How the learning rate changes after the warm-up. Default: wsd, which holds it and then lets it fall to 0."""
    decay_share: Annotated[float, Field(gt=0, le=1)] | None = None
    """The last part of the run, in which wsd's learning rate falls. Default: 0.7 in pretraining with Muon, else 0.4."""
    warmup_steps: NonNegativeInt | None = None
    """Steps over which the learning rate rises to its peak. Default: 2% to 10% of the run, by the stage."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    """Seeds the weights and the order of the data. Default: 0."""
    lr_scaling: RateScaling | None = None
    """Scale the learning rate with the batch size. Default: none."""
    lr_reference_tokens: Count | None = None
    """The batch size, in tokens, at which --lr-scaling leaves --lr as it is."""
    price_per_hour: PositiveFloat | None = None
    """What the whole job costs an hour, for a cost estimate."""

    @property
    def states_a_model(self) -> bool:
        return bool(self.model or self.init_from or self.hidden_size or self.num_hidden_layers)

    @property
    def data_shares(self) -> list[float]:
        """--data-weights, adding up to 1. They are rounded, so that 8 2 is the same as 0.8 0.2."""
        weights = [weight / max(self.data_weights) for weight in self.data_weights]  # their own sum could overflow
        return [float(f"{weight / sum(weights):.9g}") for weight in weights]

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        for rivals in RIVALS:
            if len(given := [flag_name(name) for name in rivals if getattr(self, name) is not None]) > 1:
                yield f"{' and '.join(given)} set the same thing; give one of them"
        if self.add_tokens and not self.init_from:
            yield "--add-tokens extends the tokenizer of --init-from; a new model gets one of its own from --data"
        if self.micro_batch_size == "auto" and self.accumulation_steps:
            yield (
                "--micro-batch-size auto with --accumulation-steps would make the step depend on the device; "
                "give --tokens-per-step"
            )
        if self.data_weights and len(self.data_weights) != len(self.data):
            yield (
                f"--data has {len(self.data)} entries and --data-weights {len(self.data_weights)}. "
                "Give one weight for each entry, and quote a glob so that it stays one entry."
            )
        if min(self.data_shares, default=1) < MIN_DATA_SHARE:
            yield f"--data-weights {min(self.data_weights):g} is too small beside the others to ever be drawn"
        if self.samples_replies:
            yield from self.conflicts_with_prompts()

    def conflicts_with_prompts(self) -> Iterator[str]:
        """Yields the flags that do not suit a run whose model writes the replies."""
        if self.tokens:
            yield "the lengths of sampled replies are not known beforehand; give --steps or --epochs, not --tokens"
        if self.data_weights:
            yield "--data-weights shares out target tokens, which prompts do not have; leave it out"


class RunSettings(JobSettings):
    """These are all flags that a run remembers."""

    compile: bool = True
    """Compile the model's blocks with torch.compile."""
    matmul: Literal["auto", "int8", "plain"] = "auto"
    """Whether the blocks multiply 8-bit integers. auto does so in pretraining, if a timing shows a gain."""
    cuda_graphs: bool = True
    """On one GPU with memory to spare, record a step's kernels once and replay them, which spares the host."""
    save_every: Interval | None = None
    """Steps between checkpoints, such as 500, or a time, such as 90s, 2m or 1h. Default: 10m."""
    keep_every: Steps | None = None
    """Also keep the checkpoint of every Nth step for good, to evaluate it or to branch from it."""
    eval_every: Steps | None = None
    """Steps between evaluations on the validation set. Default: a tenth of the run, or less if it may overfit."""
    memory_limit: Memory = 0.8
    """The most memory to use, such as 0.8 or 6GB. Above it the micro-batch is halved."""
    divergence_guard: bool = True
    """Roll a diverging run back, and refuse to end with a model that has blown up or is worse than at the start."""
    grad_norm_warning: PositiveFloat | None = None
    """Warn when the gradient norm, before clipping, is above this. Default: 10, and 100 for DPO."""
    target_perplexity: Annotated[float, Field(gt=1)] | None = None
    """Report when the validation perplexity first falls to this."""
    stop_at_target: bool = False
    """End the run at --target-perplexity."""
    report_to: Annotated[list[Literal["tensorboard", "wandb", "swanlab", "none"]], BeforeValidator(_several)] = [
        "tensorboard"
    ]
    """Where curves go besides metrics.jsonl."""

    log_samples: bool = False
    """Put prompts from your data, and the model's replies, into the report and the trackers."""

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if self.stop_at_target and self.target_perplexity is None:
            yield "--stop-at-target needs --target-perplexity"
        if self.matmul == "int8" and not self.compile:
            yield "--matmul int8 is fast only when it is compiled; leave out --no-compile"


class TrainSettings(RunSettings):
    """Train on text, conversations, preference pairs or prompts. The same command again resumes."""

    writes_to_buckets = True

    out: Path | None = None
    """The run folder, or an address such as s3://BUCKET/RUN. Given alone, it resumes that run."""
    branch_from: Name | None = None
    """Begin --out as a copy of this checkpoint, optimizer and place in the data included. Its run is not touched."""
    resume: Literal["auto", "require"] = "auto"
    """`require` fails if there is no checkpoint to resume from."""
    stop_after: Steps | None = None
    """Save and stop at this step, leaving the schedule as it is."""
    time_limit: Seconds | None = None
    """Save and stop before this much time has passed, such as 2h."""


def templates_among(flags: Mapping[str, Any]) -> dict[str, str]:
    """Returns those of the flags that say which fields of a record to read."""
    return {name: flags[name] for name in (*WAYS_TO_READ, "reply_template") if flags.get(name)}


def validated(model: type[Model], values: dict[str, Any]) -> Model:
    """Raises an `InputError` that names every bad value by its flag."""

    def described(problem: Any) -> str:
        message = str(problem["msg"]).removeprefix("Value error, ")
        if not problem["loc"]:
            return message
        flag = flag_name(problem["loc"][0])
        is_missing = problem["type"] in ("missing", "too_short")
        return f"{flag} is required" if is_missing else f"{flag} {problem['input']}: {message}"

    try:
        settings = model.model_validate(values)
    except ValidationError as invalid:
        raise InputError("\n  ".join(map(described, invalid.errors()))) from None
    for name, value in settings:
        for one in value if isinstance(value, list) else [value]:
            check_address(name, flag_name(name), one, writes_to_buckets=getattr(settings, "writes_to_buckets", False))
    return settings


def flag_name(field: str) -> str:
    """A field's name on the command line."""
    return "--" + field.replace("_", "-")
