"""Step 1 of a run in plain PyTorch, one document at a time, to hold the engine's gradient against."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from minimind_ds.config.settings import TrainSettings
from minimind_ds.data.cache import Cache
from minimind_ds.data.collate import from_rows
from minimind_ds.data.sampler import Position, Sampler
from minimind_ds.model.layers import saved_tensors
from minimind_ds.model.transformer import Transformer, initial_weights
from minimind_ds.objectives.next_token import summed_loss
from minimind_ds.run_files import METRICS, read_lines
from minimind_ds.train.checkpoint import Checkpoint, read_checkpoint
from minimind_ds.train.inputs import find_origin, load_data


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
    checkpoint, cache = read_checkpoint(settings.out / "checkpoints/step-1"), Cache(settings)
    state, origin = checkpoint.state, find_origin(settings, cache, checkpoint)
    documents = load_data(settings, cache, origin, state.identity["max_seq_len"]).train
    step = Sampler(documents, state.identity["seed"]).step(Position(), state.rows_per_step)
    model = Transformer(origin.shape, initial_weights(origin.shape, state.identity["seed"]))
    loss = torch.zeros(())
    for piece in np.concatenate(step.rows).tolist():
        inputs, targets = (ids[None] for ids in documents.read(*piece))
        loss = loss + summed_loss(model, from_rows(inputs, targets, np.arange(inputs.size)[None])) / step.targets
    loss.backward()
    norm = float(torch.nn.utils.clip_grad_norm_(model.parameters(), state.recipe.gradient_clipping or torch.inf))
    tensors, logged = checkpoint.tensors(), read_lines(settings.out / METRICS)[0]
    wanted = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
    got = torch.cat([recorded_gradient(checkpoint, saved.name, tensors).flatten() for saved in saved_tensors(model)])
    return Errors(
        gradient=float((got - wanted).norm() / wanted.norm()),
        norm=abs((logged["grad_norm"] or 0) / norm - 1),
        loss=abs((logged["loss"] or 0) / loss.item() - 1),
    )
