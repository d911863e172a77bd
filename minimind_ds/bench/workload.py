"""The model and documents that every contender gets, and the most that the device could do with them."""

from __future__ import annotations

import itertools
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from minimind_ds.config.batch import IGNORE
from minimind_ds.config.settings import JobSettings, flag_name
from minimind_ds.data.sample.examples import Segment, Texts
from minimind_ds.data.sample.packing import Piece, each_piece
from minimind_ds.data.sample.prompts import Prompts
from minimind_ds.data.sample.sampler import Position, RowOrder, Sampler, Step
from minimind_ds.data.store.cache import Cache
from minimind_ds.data.tokenize.chat import stop_ids_of
from minimind_ds.errors import InputError
from minimind_ds.files import json_digest, write_json
from minimind_ds.model.folder import write_model_folder
from minimind_ds.model.hf_config import to_config
from minimind_ds.model.prepacked import linear, prepacked
from minimind_ds.model.shape import ModelShape
from minimind_ds.model.transformer import initial_weights
from minimind_ds.runs.data import Data
from minimind_ds.runs.inputs import StartingModel, find_starting_model
from minimind_ds.runs.loading import load_data
from minimind_ds.runs.merge import merge, of_call
from minimind_ds.runs.method import Method

CEILING_SECONDS = 0.25


@dataclass(frozen=True)
class Workload:
    """The model and data, and the flags that make `train` use them."""

    folder: Path
    shape: ModelShape
    sampler: RowOrder
    train_flags: list[str]
    fingerprint: str  # of the training and the validation data

    @property
    def max_seq_len(self) -> int:
        return self.sampler.examples.max_seq_len

    def first_steps(self, count: int, rows: int) -> list[Step]:
        """Returns the steps that our own runs begin with."""
        return list(itertools.islice(self.sampler.steps(Position(), rows), count))

    def hand_to_peers(self, count: int, rows: int) -> int:
        """Write the documents of our first steps, and return how many of them a step has."""
        steps = self.first_steps(count, rows)
        return _write_pieces(self.folder / "train.npz", steps) // count


def _write_pieces(path: Path, steps: list[Step]) -> int:
    segments = [segment for step in steps for piece in each_piece(step.pieces) for segment in step.readable.read(piece)]
    pieces = [np.append(segment.inputs, segment.targets[-1]) for segment in segments]
    np.savez(path, tokens=np.concatenate(pieces), lengths=[len(piece) for piece in pieces])
    return len(pieces)


def open_inputs(settings: JobSettings, cache: Cache) -> tuple[StartingModel, Data]:
    """The model and the data that a new run with these settings would get."""
    merged, method = merge(of_call(settings)), Method.choose(settings)
    start = find_starting_model(merged, cache, None, method)
    return start, load_data(merged.settings, cache, start, None, method.objective.reply_budget)


def prepare(settings: JobSettings, cache: Cache, folder: Path) -> Workload:
    """Tokenise the data, and write into `folder` what the peers read."""
    start, data = open_inputs(settings, cache)
    train = data.sources[0].train
    if not isinstance(train, Texts) or not isinstance(data.valid, Texts):
        raise InputError("bench needs text, and enough of it to hold some out")
    folder.mkdir(parents=True)
    write_json(folder / "config.json", to_config(start.shape))
    _write_pieces(folder / "valid.npz", list(Sampler(data.valid, 0).epoch_steps(64)))
    flags = ["--data", str(train.store.path), "--model", str(folder / "config.json")]
    flags += ["--max-seq-len", str(train.max_seq_len), "--report-to", "none"]
    flags += ["--valid", str(data.valid.store.path)] if settings.valid else []
    return Workload(
        folder, start.shape, data.sampler(seed=0), flags, json_digest([data.fingerprint, data.valid_fingerprint])[:16]
    )


def _median_seconds(work: Callable[[], torch.Tensor]) -> float:
    seconds: list[float] = []
    while sum(seconds) < CEILING_SECONDS or len(seconds) < 3:
        started = time.perf_counter()
        work().flatten()[0].item()  # it waits for a GPU
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[1:])


def matmul_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The device's best rate on large square matrices, over sizes and layouts."""
    rates = []
    for size in (4096, 8192) if device.type == "cuda" else (1024, 2048):
        left, right = (torch.randn(size, size, device=device, dtype=dtype) for _ in range(2))
        rates += [
            2 * size**3 / _median_seconds(partial(linear, left, one)) for one in (right, right.T, prepacked(right))
        ]
    return max(rates)


def memory_bandwidth(device: torch.device) -> float:
    """The bytes that the device reads in a second, from more memory than any cache holds."""
    numbers = torch.ones(1 << 27, device=device)
    return numbers.nbytes / _median_seconds(numbers.sum)


# Each stage's flags. benchmarks/trl_stages.py reads them from the workload.
STAGES: dict[str, dict[str, Any]] = {
    "DPO": {"dpo_beta": 0.1, "dpo_sft_weight": 0},
    # The reward differs within every group, so that none is skipped as having nothing to teach.
    "GRPO": {"reward": "length:9999-9999", "group_size": 8, "max_new_tokens": 64},
    "LoRA": {"lora_rank": 16},
}
SAMPLED_ROWS = 4096


def _record(stage: str, text: str) -> dict[str, str]:
    """The first third of a text is the prompt, and the rest the reply."""
    prompt, reply = text[: len(text) // 3], text[len(text) // 3 :]
    if stage == "DPO":
        return {"prompt": prompt, "chosen": reply, "rejected": reply[len(reply) // 3 :]}
    return {"prompt": prompt} if stage == "GRPO" else {"prompt": prompt, "completion": reply}


def _ids(segment: Segment) -> tuple[list[int], list[int]]:
    reply = segment.targets[segment.targets != IGNORE].tolist()
    return segment.inputs[: len(segment.inputs) - len(reply) + 1].tolist(), reply


@dataclass(frozen=True)
class StageWorkload(Workload):
    """The peer gets the very examples of our steps."""

    stage: str

    def hand_to_peers(self, count: int, rows: int) -> int:
        examples = [
            self._example(step, piece) for step in self.first_steps(count, rows) for piece in each_piece(step.pieces)
        ]
        content = {"stage": self.stage, "options": STAGES[self.stage], "examples": examples}
        (self.folder / "stage.json").write_text(json.dumps(content))
        return len(examples) // count

    def _example(self, step: Step, piece: Piece) -> dict[str, Any]:
        if isinstance(step.examples, Prompts):
            return {"prompt": [{"role": "user", "content": step.examples.record(piece.example).as_given}]}
        (prompt, reply), *rejected = map(_ids, step.readable.read(piece))
        if rejected:
            return {"prompt_ids": prompt, "chosen_ids": reply, "rejected_ids": rejected[0][1]}
        return {"input_ids": prompt + reply, "labels": [IGNORE] * len(prompt) + reply}


def prepare_stage(stage: str, text: Workload, cache: Cache) -> StageWorkload:
    """The model has random weights. So it all but never ends a reply early, for any contender."""
    documents, folder = text.sampler.examples, text.folder / stage
    assert isinstance(documents, Texts)
    tokenizer, model = documents.store.tokenizer, folder / "model"
    model.mkdir(parents=True)
    write_model_folder(model, text.shape, initial_weights(text.shape, 0), tokenizer, stop_ids_of(tokenizer, True), {})

    longest = text.max_seq_len // 2  # both sides of a pair must fit a row
    segments = (documents.read(piece)[0] for piece in each_piece(text.first_steps(1, SAMPLED_ROWS)[0].pieces))
    texts = (tokenizer.decode(segment.inputs[1:longest].tolist()) for segment in segments)
    data = _write_lines(folder / "data.jsonl", [_record(stage, one) for one in texts if len(one.strip()) > 30])

    flags = {"data": data, "init_from": model, "max_seq_len": text.max_seq_len, **STAGES[stage]}
    settings = JobSettings(**flags, cache_dir=folder / "cache")
    cache = Cache(settings, cache.say)
    _, examples = open_inputs(settings, cache)
    words = [word for name, value in flags.items() for word in (flag_name(name), str(value))]
    words += ["--cache-dir", str(folder / "cache"), "--report-to", "none"]
    return StageWorkload(folder, text.shape, examples.sampler(seed=0), words, text.fingerprint, stage)


def _write_lines(path: Path, records: list[dict[str, str]]) -> Path:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
