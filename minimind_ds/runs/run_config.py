"""All that is decided about a run. Checkpoints and run.json store it, so a later release's defaults cannot touch it."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict

from minimind_ds.config.precision import Precision
from minimind_ds.config.settings import RunSettings
from minimind_ds.model.code import COPY
from minimind_ds.model.shape import ModelShape
from minimind_ds.recipe.recipe import Length, Recipe
from minimind_ds.zero.deepspeed_file import DeepSpeedFile

Value = TypeVar("Value")
FIXED = "a resume may not change it"
Fixed = Annotated[Value, FIXED]
# These shape the optimizer's state, or the rows.
FIXED_IN_RECIPE = ("optimizer", "average_weights", "fragment_length", "word_dropout")


class RunConfig(BaseModel):
    """`resolve` makes it. A resume may change any field that is not `Fixed`, but for the recipe's FIXED_IN_RECIPE.

    The micro-batch and compiling are no part of it, since the guards change them while the run goes on.
    """

    model_config = ConfigDict(frozen=True)

    tokenizer: Fixed[str]  # its fingerprint
    data: Fixed[str]  # the fingerprint of the training data
    data_weights: Fixed[list[float]] = []  # a mixture's shares
    shape: Fixed[ModelShape]
    initial_weights: Fixed[str | None]  # a digest; None for random ones
    seed: Fixed[int]
    max_seq_len: Fixed[int]
    objective: Fixed[str]
    task: Fixed[Literal["chat", "labels"]] = "chat"  # which is also that of text, pairs and prompts
    method: Fixed[dict[str, Any]] = {}  # the options of the objective and of LoRA, and a teacher's digest

    recipe: Recipe
    rows_per_step: int
    has_automatic_length: bool = False
    held_out: dict[str, list[int]] = {}  # the examples that are kept out of training, by their source's fingerprint
    held_out_count: int = 0
    distinct_share: float = 1.0  # of the training examples; the others are copies
    valid_fingerprint: str = ""  # empty if there is no validation set
    code_digest: str = ""  # of the user's files of rewards and tools
    revisions: dict[str, str] = {}  # of the data sets that are on a hub
    # Which release's rules made tokens of the files, and put those in order.
    reader_version: int
    data_order: int

    settings: RunSettings  # every flag that no field above stands for
    directory: str = ""  # which its relative paths start from
    deepspeed: dict[str, Any] = {}  # the content of the DeepSpeed file
    precision: Precision = "fp32"
    zero_stage: int = 2
    stage: str = ""
    earlier_stages: list[dict[str, Any]] = []  # of the model that it starts from, for the model card
    reasons: list[str] = []  # for what nobody stated

    @property
    def tokens_per_step(self) -> int:
        """Positions, on all ranks."""
        return self.rows_per_step * self.max_seq_len

    @property
    def file(self) -> DeepSpeedFile:
        return DeepSpeedFile.of(Path(self.settings.deepspeed_config), self.deepspeed)

    @property
    def automatic_length(self) -> Length | None:
        """It is None if the length was stated."""
        return self.recipe.duration if self.has_automatic_length else None

    def flat(self) -> dict[str, Any]:
        """The settings and the recipe in one mapping, by the names of the flags."""
        settled: dict[str, Any] = {
            "seed": self.seed,
            "max_seq_len": self.max_seq_len,
            self.recipe.length_unit: self.recipe.length,
        }
        settled["task"] = self.task
        return self.settings.model_dump(mode="json") | asdict(self.recipe) | settled

    def identity(self) -> dict[str, Any]:
        """What a resume may not change, by the names that messages give it."""
        fixed = {name: getattr(self, name) for name, info in type(self).model_fields.items() if FIXED in info.metadata}
        shape = {f"model {name}": value for name, value in fixed.pop("shape").to_dict().items()}
        options = fixed.pop("method") | {"--add-tokens": self.settings.add_tokens}
        of_recipe = (*FIXED_IN_RECIPE, "bpe_dropout") if self.task == "labels" else FIXED_IN_RECIPE
        return fixed | shape | {name: getattr(self.recipe, name) for name in of_recipe} | options

    def forbidden_changes(self, earlier: RunConfig) -> list[str]:
        """Describes them for the message that refuses a resume. What follows from another change is left out."""
        if self.initial_weights != earlier.initial_weights:
            if earlier.initial_weights is None:
                return ["it began from random weights, and --init-from is new"]
            return ["--init-from has other initial weights than the run began with"]
        if self.shape.code != earlier.shape.code and self.shape.unchanged == earlier.shape.unchanged:
            if earlier.shape.code is None:
                return ["it began without --model-code"]
            return [f"--model-code is not the file that it began with, of which its checkpoints have a copy, {COPY}"]
        if self.objective != earlier.objective:
            return [f"objective was {earlier.objective} and is now {self.objective}"]
        if bool(self.data_weights) != bool(earlier.data_weights):
            return [f"it began {'with' if earlier.data_weights else 'without'} --data-weights"]
        was, now = earlier.identity(), self.identity()
        if self.tokenizer != earlier.tokenizer:
            was["data"] = now["data"]
        changes = [
            f"{key} was {was.get(key, 'not set')} and is now {now.get(key, 'not set')}"
            for key in was | now
            if was.get(key) != now.get(key)
        ]
        if was["data"] != now["data"]:
            changes.append(f"so {', '.join(self.settings.data)} is not what the run began with")
        return changes

    def recipe_changes(self, earlier: RunConfig) -> list[str]:
        """Describes the changes, the step size among them."""
        changes = self.recipe.changes_from(earlier.recipe)
        if self.rows_per_step != earlier.rows_per_step:
            changes.append(f"rows a step {earlier.rows_per_step} -> {self.rows_per_step}")
        return changes

    def has_rows_of(self, earlier: RunConfig) -> bool:
        """Whether a position in the data means the same under both. After an upgrade it may not."""
        return (self.data, self.data_order) == (earlier.data, earlier.data_order)

    def has_edited_code(self, earlier: RunConfig) -> bool:
        """Whether a file of rewards or tools has changed."""
        return earlier.code_digest not in ("", self.code_digest)
