"""The model and documents that every contender gets, and the most that the device could do with them."""

from __future__ import annotations

import itertools
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from minimind_ds.config.settings import JobSettings
from minimind_ds.data.sample.examples import Texts
from minimind_ds.data.sample.packing import each_piece
from minimind_ds.data.sample.sampler import Position, RowOrder, Sampler, Step
from minimind_ds.data.store.cache import Cache
from minimind_ds.errors import InputError
from minimind_ds.files import write_json
from minimind_ds.job.data import load_data, make_sampler
from minimind_ds.job.inputs import find_starting_model
from minimind_ds.model.hf_config import to_config
from minimind_ds.model.shape import ModelShape

CEILING_SECONDS = 0.25


@dataclass(frozen=True)
class Workload:
    """The model and data, and the flags that make `train` use them."""

    folder: Path
    shape: ModelShape
    sampler: RowOrder
    train_flags: list[str]

    @property
    def max_seq_len(self) -> int:
        return self.sampler.examples.max_seq_len

    def first_steps(self, count: int, rows: int) -> list[Step]:
        """As our own runs take them."""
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


def prepare(settings: JobSettings, cache: Cache, folder: Path) -> Workload:
    """Tokenise the data, and write into `folder` what the peers read."""
    start = find_starting_model(settings, cache, None)
    data = load_data(settings, cache, start, None)
    train = data.sources[0].train
    if not isinstance(train, Texts) or not isinstance(data.valid, Texts):
        raise InputError("bench needs text, and enough of it to hold some out")
    folder.mkdir(parents=True)
    write_json(folder / "config.json", to_config(start.shape))
    _write_pieces(folder / "valid.npz", list(Sampler(data.valid, 0).epoch_steps(64)))
    flags = ["--data", str(train.store.path), "--model", str(folder / "config.json")]
    flags += ["--max-seq-len", str(train.max_seq_len), "--report-to", "none"]
    flags += ["--valid", str(data.valid.store.path)] if settings.valid else []
    return Workload(folder, start.shape, make_sampler(settings, data, None), flags)


def matmul_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The device's best rate on large square matrices, over sizes and operand orders."""
    rates = []
    for size, transposed in itertools.product((4096, 8192) if device.type == "cuda" else (1024, 2048), (False, True)):
        left, right = (torch.randn(size, size, device=device, dtype=dtype) for _ in range(2))
        seconds: list[float] = []
        while sum(seconds) < CEILING_SECONDS or len(seconds) < 3:
            started = time.perf_counter()
            (left @ (right.T if transposed else right))[0, 0].item()
            seconds.append(time.perf_counter() - started)
        rates.append(2 * size**3 / statistics.median(seconds[1:]))
    return max(rates)
