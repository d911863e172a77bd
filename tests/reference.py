"""Training in plain PyTorch on the CPU, with torch's AdamW and a textbook Muon, to hold whole runs against."""

import pytest
import torch
import torch.nn.functional as F
from helpers import SEED, final_weights, metrics, settings, train

from minimind_ds.bench.workload import open_inputs
from minimind_ds.data.sample.packing import each_piece
from minimind_ds.data.sample.sampler import Position
from minimind_ds.data.store.cache import Cache
from minimind_ds.model.attention import DocumentBounds
from minimind_ds.model.layers import EMBEDDING, saved_tensors
from minimind_ds.model.transformer import Transformer, initial_weights

DECAY, CLIPPING, ROWS = 0.5, 0.1, 8  # more decay and clipping than the defaults', so that a fault in either shows
# The relative errors allowed in a step's gradient norm, and in how far each tensor has moved after the last step.
ERRORS = {"fp32": (1e-4, 1e-3), "bf16": (0.03, 0.2), "fp16": (0.01, 0.1)}
# What docs/training.md gives for a short run of the `tiny` model, written out so that no code is shared.
USUAL = {"momentum": 0.95, "betas": (0.9, 0.95), "embedding": 1.0, "queries and keys": 1.0, "decay": 0.4}
SHORT_MUON_RUN = {"momentum": 0.85, "betas": (0.7, 0.99), "embedding": 4.0, "queries and keys": 2.5, "decay": 0.7}
RATES = {"muon": 5.7e-3, "adamw": 4e-3}
ROUNDS = [(7.4473, -17.7348, 11.9505), (3.6298, -2.2268, 0.3866), (3.2908, -2.1894, 0.4122), (2.466, -1.7599, 0.404)]


def orthogonalised(matrix):
    """What the rounds do to the singular values, by a real decomposition in float64."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm(p=4)
    for a, b, c in ROUNDS:
        values = a * values + b * values**3 + c * values**5
    return (left * values @ right).float()


def follows_plain_pytorch(corpus, out, optimizer, norm_error=1e-4, weight_error=1e-3, steps=3, **changes):
    """With the default recipe. `changes` must name a DeepSpeed file that clips at CLIPPING."""
    changes |= {"optimizer": optimizer, "weight_decay": DECAY}
    chosen = settings(corpus, out, **changes)
    train(corpus, out, steps=steps, tokens_per_step=ROWS * chosen.max_seq_len, micro_batch_size=2, **changes)
    peak, recipe = RATES[optimizer], SHORT_MUON_RUN if optimizer == "muon" else USUAL

    beginning, data = open_inputs(chosen, Cache(chosen))
    documents = data.sources[0].train
    start = initial_weights(beginning.shape, SEED)
    start[EMBEDDING] *= recipe["embedding"]
    if optimizer == "muon":
        start["model.norm.weight"][::2] = -1
    model = Transformer(beginning.shape, start)
    # Each saved matrix is optimized apart, though the model fuses some of them.
    weights = {saved.name: saved.view(saved.parameter) for saved in saved_tensors(model)}
    momenta = {name: torch.zeros_like(w) for name, w in weights.items() if optimizer == "muon" and "proj" in name}
    factors = {name: recipe["embedding"] if name == EMBEDDING else 1 for name in weights if name not in momenta}
    groups = [
        {"params": [weights[name]], "factor": factor, "weight_decay": DECAY * (weights[name].ndim > 1) / factor}
        for name, factor in factors.items()
    ]
    adamw = torch.optim.AdamW(groups, betas=recipe["betas"])
    planned = data.sampler(SEED).steps(Position(), ROWS)
    for done, (logged_norm, step) in enumerate(zip(metrics(out, "grad_norm"), planned, strict=False)):
        for piece in each_piece(step.pieces):
            inputs, targets = map(torch.from_numpy, documents.read(piece)[0][:2])
            logits = model.lm_head(model(inputs[None], DocumentBounds(torch.arange(len(inputs))[None])))[0]
            (F.cross_entropy(logits, targets, reduction="sum") / step.targets).backward()
        norm = float(torch.nn.utils.clip_grad_norm_(model.parameters(), CLIPPING))
        assert norm > CLIPPING
        assert logged_norm == pytest.approx(norm, rel=norm_error)
        rate = peak * min(1, (1 - done / steps) / recipe["decay"])  # so few steps have no warm-up
        for saved in saved_tensors(model):
            weights[saved.name].grad = saved.gradient()
        for group in adamw.param_groups:
            group["lr"] = rate * group["factor"]
        adamw.step()
        for name, momentum in momenta.items():
            gradient, (rows, columns), beta = weights[name].grad, momentum.shape, recipe["momentum"]
            update = orthogonalised(gradient + beta * momentum.mul_(beta).add_(gradient))
            size = 0.2 * (beginning.shape.hidden_size * max(1, rows / columns)) ** 0.5
            size *= recipe["queries and keys"] if "q_proj" in name or "k_proj" in name else 1
            weights[name].mul_(1 - rate * DECAY).sub_(rate * size * update)
        model.zero_grad()
    for name, got in final_weights(out).items():
        assert (got - weights[name]).norm() < weight_error * (weights[name] - start[name]).norm(), name
