"""The flags that `generate` and `eval` share: which model replies, and how."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
)
from tyro.conf import Positional

from minimind_ds.config.settings import EpisodeSettings, PrecisionFlag, ReadSettings
from minimind_ds.config.units import Seconds

TABLE_SUFFIXES = (".csv", ".xlsx")  # of `generate --out`
GREEDY_BELOW = 1e-6  # dividing by a lower temperature could overflow


@dataclass(frozen=True)
class Sampling:
    """The defaults are those of `generate`."""

    max_new_tokens: int = 256
    temperature: float = 0.8  # 0 is greedy
    top_k: int = 50  # 0 is all
    top_p: float = 0.95
    repetition_penalty: float = 1.0

    @property
    def is_greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW


def is_server(model: str) -> bool:
    """Whether a model's name is the address of one."""
    return model.lower().startswith(("http://", "https://"))


class ReplySettings(EpisodeSettings, ReadSettings):
    """None leaves the choice to the command."""

    # Which split of a data set the command takes.
    purpose: ClassVar[Literal["test", "any"]] = "any"

    model: Positional[str]
    """A run folder, checkpoint, model folder, hub name or upstream .pth; or a server, as http://HOST:PORT/v1."""
    data: list[str] = Field(default_factory=list)
    """Prompt files, folders, globs or data sets on a hub."""
    tokenizer: str | None = None
    """For a .pth, which comes with none."""
    model_code: list[str] = Field(default_factory=list)
    """For a model that was trained with --model-code: that file. Two models may have one each."""
    samples: Annotated[int, Field(ge=1, le=1024)] = 1
    """Replies for each prompt of --data."""
    max_new_tokens: PositiveInt = 256
    """The longest reply, with any tools' results."""
    temperature: NonNegativeFloat | None = None
    """0 always takes the likeliest token. Default: 0.8; 0 for a table or `eval`; 1 for `eval --samples`."""
    top_k: NonNegativeInt | None = None
    """Sample among this many tokens; 0 is all. Default: 50; all for `eval`; a server's own, unless given."""
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    """Sample among the likeliest tokens that add up to this. Default: 0.95; 1 for `eval`."""
    repetition_penalty: Annotated[PositiveFloat, Field(ge=0.01, le=100)] = 1.0
    """Above 1, such as 1.2, tokens that have occurred become less likely. This cures many loops."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    """Makes the sampling repeatable. Default: 0 with --data."""
    choices: Path | None = None
    """Reply with one of this file's lines. Default: with one of the model's labels, if it was trained on some."""
    no_choices: bool = False
    """Let a model that was trained on labels write freely."""
    api_model: str | None = None
    """The model's name on a server. The key, if it needs one, is read from OPENAI_API_KEY."""
    api_extra: str | None = None
    """More fields for a server's requests, as JSON, such as '{"reasoning_effort": "low"}'. null removes a field."""
    precision: PrecisionFlag | None = None
    """For a model on this machine. Default: replies in 16 bits on a GPU; losses and a CPU in fp32."""
    concurrency: Annotated[int, Field(ge=1, le=1024)] = 8
    """Requests that a server gets at once."""
    request_timeout: Seconds = 600
    """How long to wait for a server's reply, before it is asked again."""

    @property
    def models(self) -> list[str]:
        """Returns all models that the command names."""
        return [self.model]

    @property
    def asks_for_sampling(self) -> bool:
        """Whether any flag says that replies are to be drawn at random."""
        return bool(self.temperature) or (
            self.temperature is None and any(map(self.is_changed, ("top_k", "top_p", "samples")))
        )

    @property
    def api_fields(self) -> dict[str, Any]:
        """--api-extra, parsed."""
        return dict(json.loads(self.api_extra or "{}"))

    @field_validator("api_extra")
    @classmethod
    def _is_an_object(cls, text: str | None) -> str | None:
        if text is not None and not isinstance(json.loads(text), dict):
            raise ValueError("""write a JSON object, such as '{"enable_thinking": false}'""")
        return text

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if any(map(is_server, self.models)) != bool(self.api_model):
            yield "a server's address, such as http://127.0.0.1:8080/v1, and --api-model NAME go together"
        if self.api_extra and not self.api_model:
            yield "--api-extra has no effect without a server as the model"
        if self.choices and self.no_choices:
            yield "--choices and --no-choices contradict each other"
        if self.choices and (self.tools or self.api_model):
            yield "--choices needs a model on this machine, and no --tools"
        if self.precision and all(map(is_server, self.models)):
            yield "--precision has no effect on a server"

    def sampling(self, defaults: Sampling, model: str) -> Sampling:
        """The flags, and else the `defaults`."""
        given = {one.name: value for one in fields(Sampling) if (value := getattr(self, one.name)) is not None}
        return replace(replace(defaults, top_k=0) if is_server(model) else defaults, **given)
