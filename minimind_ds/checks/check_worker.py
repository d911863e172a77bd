"""What each rank of `minimind-ds check` runs: one step to compare, then a resumed and an uninterrupted run."""

from __future__ import annotations

import os
import sys
import time
from dataclasses import astuple, dataclass
from pathlib import Path

import torch

from minimind_ds.checks.check import RESULT
from minimind_ds.config.settings import TrainSettings
from minimind_ds.data.sample.collate import batch_of
from minimind_ds.data.sample.packing import each_piece
from minimind_ds.data.sample.sampler import Position
from minimind_ds.data.store.cache import Cache
from minimind_ds.files import file_digest, write_json
from minimind_ds.model.layers import saved_tensors
from minimind_ds.model.transformer import Transformer
from minimind_ds.objectives.objective import LOSS, Objective
from minimind_ds.run_files import METRICS, read_lines, read_run
from minimind_ds.runs.checkpoint import Checkpoint, read_checkpoint
from minimind_ds.runs.merge import Invocation, merge, records_of
from minimind_ds.runs.spec import specify_run
from minimind_ds.runtime.cluster import Cluster, disconnect, join
from minimind_ds.runtime.device import EMULATE_PRECISION
from minimind_ds.runtime.signals import StopRequest
from minimind_ds.train.run import Run
from minimind_ds.zero import deepspeed_file
from minimind_ds.zero.precision import stated_precision


@dataclass(frozen=True)
class Errors:
    """Relative to plain PyTorch in fp32."""

    gradient: float
    norm: float
    loss: float


def recorded_gradient(checkpoint: Checkpoint, name: str, tensors: dict[str, torch.Tensor]) -> torch.Tensor:
    """After one step, the first moment is a known multiple of the clipped gradient that the optimizer was given."""
    recipe = checkpoint.state.config.recipe
    if f"{name}.momentum" in tensors:
        return tensors[f"{name}.momentum"] / (1 - recipe.momentum)
    return tensors[f"{name}.exp_avg"] / (1 - recipe.beta1)


def first_step_errors(run: Path, own_objective: Objective | None = None) -> Errors:
    """For a run that has saved its first step."""
    checkpoint = read_checkpoint(run / "checkpoints/step-1")
    state, alone_on_cpu = checkpoint.state, Cluster()
    in_fp32 = {"precision": "fp32", "deepspeed_config": "zero2_auto.json"}
    merged = merge(in_fp32, records_of(run, state.config, in_fp32))
    spec = specify_run(merged, checkpoint, alone_on_cpu, Cache(merged.settings), own_objective)
    objective = spec.begin_objective(alone_on_cpu)
    model = Transformer(spec.start.shape, spec.first_weights(), lora=spec.job.method.lora)
    planned = spec.sampler.step(Position(), state.config.rows_per_step)
    step = objective.prepare(planned, lambda: model)
    loss = torch.zeros(())
    for piece in each_piece(step.pieces):
        alone = batch_of([step.readable.read(piece)], height=1, width=piece.length, style=step.style._replace(span=0))
        sums = objective.sums_with_balance(model, alone)
        (objective.total_loss(sums) / objective.denominator(step)).backward()
        loss += sums[LOSS].detach() / objective.denominator(step)
    tensors, logged = checkpoint.tensors(), read_lines(run / METRICS)[0]
    trainable = [saved for saved in saved_tensors(model) if saved.trainable]
    # In fp64, since a CPU's fp32 norm of a large tensor is off by more than the tolerance.
    wanted = torch.cat([saved.gradient().flatten() for saved in trainable]).double()
    norm = float(wanted.norm())
    wanted *= min(1.0, (state.config.recipe.gradient_clipping or torch.inf) / (norm + 1e-6))  # as torch clips
    got = torch.cat([recorded_gradient(checkpoint, saved.name, tensors).flatten() for saved in trainable])
    return Errors(
        gradient=float((got - wanted).norm() / wanted.norm()),
        norm=abs((logged["grad_norm"] or 0) - norm) / max(norm, 1e-30),
        loss=abs((logged["loss"] or 0) - loss.item()) / max(abs(loss.item()), 0.1),
    )


def _write_inputs(folder: Path) -> None:
    # Uneven lengths, so that a wrong weighting of micro-batches shows.
    lines = (" ".join(f"w{start * word % 23}" for word in range(1 + start * 7 % 13)) for start in range(500))
    (folder / "corpus.txt").write_text("\n".join(lines))


def check_config(folder: Path, cluster: Cluster, stop: StopRequest) -> None:
    """Train with the folder's ds.json, and leave the result beside it."""
    cluster.run_on_leader(lambda: _write_inputs(folder))
    file = deepspeed_file.load(str(folder / "ds.json"))
    whole = TrainSettings(
        deepspeed_config=str(folder / "ds.json"),
        data=[str(folder / "corpus.txt")],
        out=folder / "whole",
        cache_dir=folder / "cache",
        model="tiny",
        max_seq_len=16,
        steps=3,
        compile=False,
        precision=None if stated_precision(file) else "fp32",
        compression=None if file.get("communication_data_type") else "none",
        report_to=[],
    )
    parts = whole.model_copy(update={"out": folder / "parts"})
    for settings in (parts.model_copy(update={"stop_after": 1}), parts, whole):
        Run(Invocation.of(settings), cluster, stop).execute()
    if cluster.is_leader:
        digests = [file_digest(folder / run / "model/model.safetensors") for run in ("parts", "whole")]
        used = read_run(folder / "whole")["settings"]
        result = {
            "precision": used["precision"] if used["compression"] == "none" else used["compression"],
            "gradient_error": max(astuple(first_step_errors(folder / "parts"))),
            "resumed_exactly": digests[0] == digests[1],
            "ended_at": time.time(),
        }
        write_json(folder / RESULT, result)


def main(folders: list[str]) -> None:
    """Check each folder's config in turn."""
    os.environ[EMULATE_PRECISION] = "1"
    stop = StopRequest()
    with join(stop) as cluster:
        for folder in folders:
            check_config(Path(folder), cluster, stop)
    disconnect()


if __name__ == "__main__":
    main(sys.argv[1:])
