"""Step 1 of a run in plain PyTorch, one example at a time, to hold the engine's gradient against."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from minimind_ds.config.lint import load_checked
from minimind_ds.config.settings import TrainSettings
from minimind_ds.data.sample.collate import batch_of
from minimind_ds.data.sample.packing import each_piece
from minimind_ds.data.sample.sampler import Position
from minimind_ds.data.store.cache import Cache
from minimind_ds.job.checkpoint import Checkpoint, read_checkpoint
from minimind_ds.job.spec import specify_run
from minimind_ds.model.layers import saved_tensors
from minimind_ds.model.transformer import Transformer
from minimind_ds.objectives.objective import LOSS, Objective
from minimind_ds.run_files import METRICS, read_lines
from minimind_ds.runtime.cluster import Cluster


@dataclass(frozen=True)
class Errors:
    """Relative to plain PyTorch in fp32."""

    gradient: float
    norm: float
    loss: float


def recorded_gradient(checkpoint: Checkpoint, name: str, tensors: dict[str, torch.Tensor]) -> torch.Tensor:
    """After one step, the first moment is a known multiple of the clipped gradient that the optimizer was given."""
    recipe = checkpoint.state.recipe
    if f"{name}.momentum" in tensors:
        return tensors[f"{name}.momentum"] / (1 - recipe.momentum)
    return tensors[f"{name}.exp_avg"] / (1 - recipe.beta1)


def first_step_errors(settings: TrainSettings, own_objective: Objective | None = None) -> Errors:
    """For a run that has saved its first step."""
    checkpoint = read_checkpoint(settings.out / "checkpoints/step-1")
    state, alone_on_cpu = checkpoint.state, Cluster()
    in_fp32 = settings.model_copy(update={"precision": "fp32", "deepspeed_config": "zero2_auto.json"})
    file, _ = load_checked(in_fp32.deepspeed_config)
    spec = specify_run(in_fp32, file, checkpoint, alone_on_cpu, Cache(settings), own_objective)
    objective = spec.begin_objective(alone_on_cpu)
    model = Transformer(spec.start.shape, spec.first_weights(), lora=spec.job.method.lora)
    planned = spec.sampler.step(Position(), state.rows_per_step)
    step = objective.prepare(planned, lambda: model)
    loss = torch.zeros(())
    for piece in each_piece(step.pieces):
        alone = batch_of([step.readable.read(piece)], height=1, width=piece.length)
        sums = objective.sums(model, alone)
        (objective.total_loss(sums) / objective.denominator(step)).backward()
        loss += sums[LOSS].detach() / objective.denominator(step)
    norm = float(torch.nn.utils.clip_grad_norm_(model.parameters(), state.recipe.gradient_clipping or torch.inf))
    tensors, logged = checkpoint.tensors(), read_lines(settings.out / METRICS)[0]
    trainable = [saved for saved in saved_tensors(model) if saved.trainable]
    wanted = torch.cat([saved.gradient().flatten() for saved in trainable])
    got = torch.cat([recorded_gradient(checkpoint, saved.name, tensors).flatten() for saved in trainable])
    return Errors(
        gradient=float((got - wanted).norm() / wanted.norm()),
        norm=abs((logged["grad_norm"] or 0) - norm) / max(norm, 1e-30),
        loss=abs((logged["loss"] or 0) - loss.item()) / max(abs(loss.item()), 0.1),
    )
