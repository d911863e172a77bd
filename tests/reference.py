"""Training in plain PyTorch on the CPU, with torch's AdamW and a textbook Muon, to hold whole runs against."""

import pytest
import torch
import torch.nn.functional as F
from helpers import final_weights, metrics, settings, train

from minimind_ds.data.sample.packing import each_piece
from minimind_ds.data.sample.sampler import Position
from minimind_ds.data.store.cache import Cache
from minimind_ds.model.attention import DocumentBounds
from minimind_ds.model.layers import saved_tensors
from minimind_ds.model.transformer import Transformer, initial_weights
from minimind_ds.train.data import load_data, make_sampler
from minimind_ds.train.inputs import find_starting_model

RATE, DECAY, CLIPPING, ROWS = 1e-2, 0.5, 0.1, 8
# The relative errors allowed in a step's gradient norm, and in how far each tensor has moved after the last step.
ERRORS = {"fp32": (1e-4, 1e-3), "bf16": (0.03, 0.2), "fp16": (0.01, 0.1)}


def newton_schulz(matrix):
    x = matrix.T if matrix.shape[0] > matrix.shape[1] else matrix
    x = x / x.norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return x.T if matrix.shape[0] > matrix.shape[1] else x


def follows_plain_pytorch(corpus, out, optimizer, norm_error=1e-4, weight_error=1e-3, steps=3, **changes):
    """`changes` must name a DeepSpeed file that clips at CLIPPING."""
    chosen = settings(corpus, out, recipe_version=1, **changes)
    recipe = {"lr": RATE, "schedule": "constant", "warmup_steps": 0, "weight_decay": DECAY, "optimizer": optimizer}
    train(
        corpus,
        out,
        steps=steps,
        tokens_per_step=ROWS * chosen.max_seq_len,
        micro_batch_size=2,
        recipe_version=1,
        **recipe,
        **changes,
    )
    cache = Cache(chosen)
    beginning = find_starting_model(chosen, cache, None)
    data = load_data(chosen, cache, beginning, None)
    documents = data.sources[0].train
    start = initial_weights(beginning.shape, 0)
    model = Transformer(beginning.shape, start)
    # Each saved matrix is optimized apart, though the model fuses some of them.
    weights = {saved.name: saved.view(saved.layer.weight) for saved in saved_tensors(model)}
    momenta = {name: torch.zeros_like(w) for name, w in weights.items() if optimizer == "muon" and "proj" in name}
    groups = [{"params": [w], "weight_decay": DECAY * (w.ndim > 1)} for n, w in weights.items() if n not in momenta]
    adamw = torch.optim.AdamW(groups, lr=RATE, betas=(0.9, 0.95))
    planned = make_sampler(chosen, data, None).steps(Position(), ROWS)
    for logged_norm, step in zip(metrics(out, "grad_norm"), planned, strict=False):
        for piece in each_piece(step.pieces):
            inputs, targets = map(torch.from_numpy, documents.read(piece)[0][:2])
            logits = model.lm_head(model(inputs[None], DocumentBounds(torch.arange(len(inputs))[None])))[0]
            (F.cross_entropy(logits, targets, reduction="sum") / step.targets).backward()
        norm = float(torch.nn.utils.clip_grad_norm_(model.parameters(), CLIPPING))
        assert norm > CLIPPING
        assert logged_norm == pytest.approx(norm, rel=norm_error)
        for saved in saved_tensors(model):
            weights[saved.name].grad = saved.gradient()
        adamw.step()
        for name, momentum in momenta.items():
            gradient, (rows, columns) = weights[name].grad, momentum.shape
            update = newton_schulz(gradient + 0.95 * momentum.mul_(0.95).add_(gradient))
            size = 0.2 * (beginning.shape.hidden_size * max(1, rows / columns)) ** 0.5
            weights[name].mul_(1 - RATE * DECAY).sub_(RATE * size * update)
        model.zero_grad()
    for name, got in final_weights(out).items():
        assert (got - weights[name]).norm() < weight_error * (weights[name] - start[name]).norm(), name
