"""Estimates for a card: a step's time, and the model and length that suit some hours. They read almost no data."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from minimind_ds.config.settings import JobSettings, flag_name
from minimind_ds.config.units import parse_count, show_count
from minimind_ds.data.read import sources
from minimind_ds.data.read.corpus import Corpus
from minimind_ds.data.read.listing import Listing, Selection
from minimind_ds.data.store.cache import prepared_store_path
from minimind_ds.files import read_json
from minimind_ds.model.grouped_matmul import padding_share
from minimind_ds.model.presets import PRESETS
from minimind_ds.model.shape import ModelShape
from minimind_ds.runtime.cards import Card

# An assumption, not a measurement: upstream's published time on an RTX 3090 works out at 46% of its peak.
ASSUMED_PEAK_SHARE = 0.4
# The host's seconds for one layer, from the GPU rehearsal on a Zen 3 core (docs/contributing/gpu.md).
COMPILED_PASS_SECONDS = 0.001  # forward and backward, for one micro-batch
UNCOMPILED_PASS_SECONDS = 0.003
UPDATE_SECONDS = 0.0007


@dataclass(frozen=True)
class StepTime:
    """One rank's step."""

    device_seconds: float
    host_seconds: float
    # The host launches the update only once it has the gradient's norm, so the card has nothing else to do meanwhile.
    update_seconds: float
    communication_seconds: float = 0.0  # the part of it that computing does not hide

    @property
    def seconds(self) -> float:
        return max(self.device_seconds, self.host_seconds) + self.update_seconds + self.communication_seconds


def _flops_on_a_card(shape: ModelShape, context: float) -> float:
    """Returns a token's FLOPs, with the padding that its experts compute."""
    flops = shape.flops_per_token(context)
    if shape.experts:
        routed_weights = shape.layers * shape.experts.active * 3 * shape.hidden_size * shape.intermediate_size
        flops += 6 * routed_weights * padding_share(shape.experts.count)
    return flops


def step_time(
    shape: ModelShape,
    card: Card,
    *,
    positions: float,
    context: float,
    micro_batches: int,
    compiled: bool,
    checkpointing: bool,
    frozen: ModelShape | None = None,
    adapters_only: bool = False,
    cuda_graphs: bool = False,
) -> StepTime:
    """Estimates the step for a rank that computes `positions` in 16 bits, each attending to `context` others.

    `frozen` is a teacher or a reference.
    """
    # The forward pass, the activations' gradient and the weights' gradient are each a third of the work.
    passes = 4 / 3 if checkpointing else 1.0
    flops = positions * _flops_on_a_card(shape, context) * (passes - 1 / 3 if adapters_only else passes)
    if frozen:
        flops += positions * _flops_on_a_card(frozen, context) / 3
        passes += frozen.layers / shape.layers / 3
    pass_seconds = COMPILED_PASS_SECONDS if compiled else UNCOMPILED_PASS_SECONDS
    return StepTime(
        device_seconds=flops / (card.peak_tflops * 1e12 * (card.measured_share or ASSUMED_PEAK_SHARE)),
        host_seconds=0.0 if cuda_graphs else shape.layers * micro_batches * pass_seconds * passes,
        update_seconds=shape.layers * UPDATE_SECONDS,
    )


CANDIDATES = ("26m", "64m", "104m")  # smallest first
TOKENS_A_PARAMETER = 20  # below this, a smaller model reaches a lower loss in the same time (Hoffmann et al., 2022)
MAX_EPOCHS = 4  # later passes over the same text add little (Muennighoff et al., 2023)
START_UP_SECONDS = 180  # assumed, for compiling, evaluations and saves
# Both measured on the benchmark corpus, with a trained tokenizer of 6,400 (docs/performance.md).
BYTES_A_TOKEN = 3.3
TOKENISED_A_SECOND = 1_700_000
SAMPLED_BYTES = 1 << 22


@dataclass(frozen=True)
class CorpusSize:
    """How much data there is."""

    tokens: float
    needs_tokenising: bool = True

    @classmethod
    def from_bytes(cls, size: float) -> CorpusSize:
        return cls(size / BYTES_A_TOKEN)

    @classmethod
    def of_files(cls, names: Sequence[str]) -> CorpusSize:
        """A store says how many tokens it has. Other files are judged by their size once unpacked."""
        tokens, needs_tokenising = 0.0, False
        for name in names:
            if store := prepared_store_path([name]):
                tokens += read_json(store / "store.json").get("tokens", 0)
                continue
            needs_tokenising = True
            for file in Listing([name], Selection()).files:
                with sources.open_bytes(file) as (stream, bytes_read):
                    unpacked = len(stream.read(SAMPLED_BYTES))
                    tokens += file.size * unpacked / max(1, bytes_read()) / BYTES_A_TOKEN
        return cls(tokens, needs_tokenising)

    @property
    def tokenising_seconds(self) -> float:
        return self.tokens / TOKENISED_A_SECOND if self.needs_tokenising else 0.0


def are_text(settings: JobSettings) -> bool:
    """Whether the data begins with text, or is not at hand."""
    if not settings.data or settings.tokens:
        return True
    if store := prepared_store_path(settings.data[:1]):
        return bool(read_json(store / "store.json").get("kind") == "text")
    with closing(Corpus(settings.data[:1], settings).documents("reading")) as documents:  # type: ignore[type-var]
        return isinstance(next(documents)[1], str)


# Gives the plan for a model (None is the settings' own) and a length in tokens.
Planner = Callable[[str | None, int], dict[str, Any]]


def recommend(
    settings: JobSettings, planner: Planner, seconds: float, corpus: CorpusSize | None
) -> tuple[str | None, int]:
    """The largest preset that gets enough tokens, or else the smallest; and its length. A stated model is kept."""
    candidates: Sequence[str | None] = [settings.model] if settings.states_a_model else CANDIDATES
    lengths = {model: _longest_run(model, planner, seconds, corpus) for model in candidates}
    enough = [name for name in CANDIDATES if lengths.get(name, 0) >= TOKENS_A_PARAMETER * PRESETS[name].parameters]
    model = enough[-1] if enough else candidates[0]
    return model, lengths[model]


def _longest_run(model: str | None, planner: Planner, seconds: float, corpus: CorpusSize | None) -> int:
    tokens = 1e9
    for _ in range(4):  # the step, and so the speed, depends a little on the length
        tokens *= seconds / planner(model, max(1, round(tokens)))["estimated_seconds"]
    if corpus:
        tokens = min(tokens, MAX_EPOCHS * corpus.tokens)
    return max(1, int(parse_count(show_count(tokens * 0.995))))  # rounded, and not upwards


def train_command(settings: JobSettings, model: str | None, tokens: int, ranks: int, nodes: int) -> str:
    """Returns the command, with the flags that the plan was given."""
    given = settings.model_dump(
        mode="json", exclude_defaults=True, include=set(JobSettings.model_fields) - {"settings"}
    )
    flags = {"data": ["corpus.jsonl"], "out": "runs/first", **given, "model": model, "tokens": show_count(tokens)}
    where = ["--hostfile", "hostfile"] if nodes > 1 else ["--num_gpus", str(ranks)]
    words = ["deepspeed", *where, "--module", "minimind_ds"] if ranks > 1 else ["minimind-ds"]
    words.append("train")
    for name, value in flags.items():
        if isinstance(value, bool):
            words.append(flag_name(name if value else f"no_{name}"))
        elif value is not None:
            words += [flag_name(name), *map(str, value if isinstance(value, list) else [value])]
    return shlex.join(words)
