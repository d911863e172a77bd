"""Check that decoding with the cache computes the model that is trained."""

from __future__ import annotations

import numpy as np
import torch

from minimind_ds.config.precision import Precision, number_format
from minimind_ds.config.replies import Sampling
from minimind_ds.generation.decoding import Batch, Decoder, SequenceState
from minimind_ds.model import attention
from minimind_ds.model.transformer import Transformer
from minimind_ds.runtime import device as devices

DECODED_TOKENS = 4
TOLERANCE = {"fp32": 2e-4, "fp16": 0.01, "bf16": 0.05}  # of a token's log-probability


def decoding_disagreement(model: Transformer, precision: Precision) -> str | None:
    """In words, if decoding with the cache gives other probabilities than the whole sequences do in training."""
    chance, vocabulary = np.random.default_rng(0), model.shape.vocab_size
    sequences = [
        SequenceState.of(chance.integers(vocabulary, size=length).tolist(), 0, DECODED_TOKENS) for length in (1, 5, 19)
    ]
    batch = Batch(
        Decoder(model, Sampling(DECODED_TOKENS, 1.0, 0, 1.0), (), vocabulary, precision),
        len(sequences),
        sequences[-1].end,
    )
    batch.add(sequences)
    while sequences[0].is_running:
        batch.advance()
    for sequence in sequences:
        tokens = torch.tensor([sequence.tokens], device=model.device)
        positions = torch.arange(tokens.shape[1], device=model.device)[None]
        with torch.no_grad(), devices.autocast(model.device, precision):
            hidden = model.with_kernels(tokens, positions, [attention.plain] * model.shape.layers)
            whole = model.lm_head.log_probabilities(hidden[0, -DECODED_TOKENS - 1 : -1], tokens[0, -DECODED_TOKENS:])
        error = abs(float(whole.sum()) - sequence.log_probability) / DECODED_TOKENS
        if not error < TOLERANCE[number_format(precision)]:
            return f"differ by {error:.2g} a token"
    return None
