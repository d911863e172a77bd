"""What a resume may not change."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, model_serializer, model_validator

from minimind_ds.config.settings import OptimizerName
from minimind_ds.model.shape import ModelShape

SHAPE_PREFIX = "model "


class RunIdentity(BaseModel):
    """Saved under format 1's keys, which are also how messages name the fields.

    A new field needs a default that is true of the checkpoints that lack it.
    """

    model_config = ConfigDict(frozen=True, populate_by_name=True)

    tokenizer: str  # its fingerprint
    data: str  # the training store's fingerprint
    held_out: int = Field(validation_alias="documents held out of --data")
    shape: ModelShape
    initial_weights: str | None = Field(validation_alias="initial weights")  # a digest; None for random ones
    seed: int
    max_seq_len: int
    optimizer: OptimizerName
    objective: str = "next token"
    reader_version: int = 1  # how its files were read
    data_order: int = 1
    data_weights: list[float] = []  # a mixture's shares
    method: dict[str, Any] = {}  # the options of the objective and of LoRA, a teacher's digest, the rewards' names

    @model_validator(mode="before")
    @classmethod
    def _gather_shape(cls, saved: dict[str, Any]) -> dict[str, Any]:
        if "shape" in saved:
            return saved
        shape = {key.removeprefix(SHAPE_PREFIX): value for key, value in saved.items() if key.startswith(SHAPE_PREFIX)}
        return saved | {"shape": ModelShape.from_dict(shape)}

    @model_serializer
    def as_saved(self) -> dict[str, Any]:
        """Flat, under the saved keys."""
        saved: dict[str, Any] = {}
        for name, field in type(self).model_fields.items():
            if name == "shape":
                saved |= {SHAPE_PREFIX + key: value for key, value in self.shape.to_dict().items()}
            else:
                saved[str(field.validation_alias or name)] = getattr(self, name)
        return saved

    def changes_from(self, earlier: RunIdentity) -> list[str]:
        """In words, for the message that refuses a resume. What follows from another change is left out."""
        if self.initial_weights != earlier.initial_weights:
            if earlier.initial_weights is None:
                return ["it began from random weights, and --init-from is new"]
            return ["--init-from has other initial weights than the run began with"]
        if self.objective != earlier.objective:
            return [f"objective was {earlier.objective} and is now {self.objective}"]
        if bool(self.data_weights) != bool(earlier.data_weights):
            return [f"it began {'with' if earlier.data_weights else 'without'} --data-weights"]
        if self.data != earlier.data:
            earlier = earlier.model_copy(update={"held_out": self.held_out})
        if self.tokenizer != earlier.tokenizer:
            earlier = earlier.model_copy(update={"data": self.data})
        was, now = (one.as_saved() | {"method": None} | one.method for one in (earlier, self))
        return [
            f"{key} was {was.get(key, 'not set')} and is now {now.get(key, 'not set')}"
            for key in was | now
            if was.get(key) != now.get(key)
        ]
