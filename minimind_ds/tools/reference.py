"""Step 1 of a run in plain PyTorch, one example at a time, to hold the engine's gradient against."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from minimind_ds.config.settings import TrainSettings
from minimind_ds.data.sample.collate import batch_of
from minimind_ds.data.sample.packing import each_piece
from minimind_ds.data.sample.sampler import Position
from minimind_ds.data.store.cache import Cache
from minimind_ds.model.layers import saved_tensors
from minimind_ds.model.transformer import Transformer
from minimind_ds.objectives.objective import LOSS
from minimind_ds.run_files import METRICS, read_lines
from minimind_ds.train.checkpoint.folders import Checkpoint, read_checkpoint
from minimind_ds.train.data import load_data, make_sampler
from minimind_ds.train.inputs import find_starting_model
from minimind_ds.train.run_spec import choose_objective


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


def first_step_errors(settings: TrainSettings) -> Errors:
    """For a run from random weights that has saved its first step."""
    checkpoint = read_checkpoint(settings.out / "checkpoints/step-1")
    state, cache = checkpoint.state, Cache(settings)
    start = find_starting_model(settings, cache, checkpoint)
    data = load_data(settings, cache, start, state.identity)
    objective = choose_objective(settings, start, data)
    model = Transformer(start.shape, start.weights(state.identity.seed, state.recipe))
    planned = make_sampler(settings, data, state.identity).step(Position(), state.rows_per_step)
    step = objective.prepare(planned, lambda: model)
    loss = torch.zeros(())
    for piece in each_piece(step.pieces):
        alone = batch_of([step.examples.read(piece)], height=1, width=piece.length)
        loss = loss + objective.sums(model, alone)[LOSS] / objective.denominator(step)
    loss.backward()
    norm = float(torch.nn.utils.clip_grad_norm_(model.parameters(), state.recipe.gradient_clipping or torch.inf))
    tensors, logged = checkpoint.tensors(), read_lines(settings.out / METRICS)[0]
    trainable = [saved for saved in saved_tensors(model) if saved.trainable]
    wanted = torch.cat([saved.gradient().flatten() for saved in trainable])
    got = torch.cat([recorded_gradient(checkpoint, saved.name, tensors).flatten() for saved in trainable])
    return Errors(
        gradient=float((got - wanted).norm() / wanted.norm()),
        norm=abs((logged["grad_norm"] or 0) / norm - 1),
        loss=abs((logged["loss"] or 0) / loss.item() - 1),
    )
