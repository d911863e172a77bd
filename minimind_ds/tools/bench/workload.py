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
from minimind_ds.data.cache import Cache
from minimind_ds.data.documents import Documents
from minimind_ds.data.sampler import Position, Sampler, Step
from minimind_ds.errors import InputError
from minimind_ds.files import write_json
from minimind_ds.model.presets import ModelShape
from minimind_ds.train import inputs

CEILING_SECONDS = 0.25


@dataclass(frozen=True)
class Workload:
    folder: Path
    shape: ModelShape
    sampler: Sampler
    train_flags: list[str]

    @property
    def max_seq_len(self) -> int:
        return self.sampler.documents.max_seq_len

    def first_steps(self, count: int, rows: int) -> list[Step]:
        return list(itertools.islice(self.sampler.steps(Position(), rows), count))

    def hand_to_peers(self, count: int, rows: int) -> int:
        """Write the documents of our first steps, and return how many of them a step has."""
        steps = self.first_steps(count, rows)
        return _write_pieces(self.folder / "train.npz", steps, self.sampler.documents) // count


def _write_pieces(path: Path, steps: list[Step], documents: Documents) -> int:
    read = [documents.read(*piece) for step in steps for piece in np.concatenate(step.rows).tolist()]
    pieces = [np.append(inputs, targets[-1]) for inputs, targets in read]
    np.savez(path, tokens=np.concatenate(pieces), lengths=[len(piece) for piece in pieces])
    return len(pieces)


def prepare(settings: JobSettings, cache: Cache, folder: Path) -> Workload:
    origin = inputs.find_origin(settings, cache, None)
    data = inputs.load_data(settings, cache, origin, None)
    if data.train.store.kind != "text" or data.valid is None:
        raise InputError("bench needs text, and enough of it to hold some out")
    folder.mkdir(parents=True)
    write_json(folder / "config.json", origin.shape.to_config())
    _write_pieces(folder / "valid.npz", list(Sampler(data.valid, 0).epoch_steps(64)), data.valid)
    flags = ["--data", str(data.train.store.path), "--model", str(folder / "config.json")]
    flags += ["--max-seq-len", str(data.train.max_seq_len), "--report-to", "none"]
    flags += ["--valid", str(data.valid.store.path)] if settings.valid else []
    return Workload(folder, origin.shape, Sampler(data.train, 0), flags)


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
