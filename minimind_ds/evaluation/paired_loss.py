"""Compare two models' losses document by document, in bits a byte, which does not depend on the tokenizer."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from minimind_ds.config.batch import IGNORE
from minimind_ds.data.sample.collate import collate
from minimind_ds.data.sample.examples import Examples
from minimind_ds.data.sample.layout import Layout
from minimind_ds.data.sample.packing import EXAMPLE
from minimind_ds.data.sample.sampler import Sampler
from minimind_ds.errors import InputError
from minimind_ds.evaluation.intervals import interval_around_mean
from minimind_ds.evaluation.validation import MICRO_BATCH_POSITIONS
from minimind_ds.generation.loaded_model import LoadedModel
from minimind_ds.objectives.log_probabilities import target_log_probabilities
from minimind_ds.runtime import device as devices

# Chat templates and normalisation make one text a little longer or shorter.
TEMPLATE_BYTES, MAX_SIZE_GAP = 16, 0.05


class DocumentLosses(NamedTuple):
    """Each document's summed loss, and the size of the text that it is for."""

    bits: NDArray[np.float64]
    sizes: NDArray[np.float64]  # in bytes

    def among(self, chosen: NDArray[np.bool_]) -> tuple[float, NDArray[np.float64]]:
        """Returns those documents' bits a byte, and how far each of them pulls that figure up or down."""
        bits, sizes = self.bits[chosen], self.sizes[chosen]
        ratio = bits.sum() / sizes.sum()
        return float(ratio), (bits - ratio * sizes) / sizes.mean()


@torch.no_grad()
def document_losses(loaded: LoadedModel, examples: Examples) -> DocumentLosses:
    losses, device = DocumentLosses(np.zeros(examples.count), np.zeros(examples.count)), loaded.model.device
    for step in Sampler(examples, seed=0).epoch_steps(max(1, MICRO_BATCH_POSITIONS // examples.max_seq_len)):
        batch = collate(Layout(step.rows, len(step.rows), examples.max_seq_len), step.readable)
        with devices.autocast(device, loaded.precision):
            nats = -target_log_probabilities(loaded.model, batch.to(device)).cpu().numpy()
        is_real = (batch.targets != IGNORE).numpy()
        documents = np.concatenate(step.rows)[batch.target_segments.numpy()[is_real], EXAMPLE]
        np.add.at(losses.bits, documents, nats[is_real] / math.log(2))
        np.add.at(losses.sizes, documents, loaded.tokenizer.token_bytes[batch.targets.numpy()[is_real]])
    return losses


def compared(first: DocumentLosses, second: DocumentLosses) -> dict[str, Any]:
    """The interval is that of a difference of two ratios, by the delta method."""
    if len(first.bits) != len(second.bits):
        raise InputError("the two tokenizers do not read the same documents from --data, so they cannot be paired")
    # A reply that is cut off for only one model is not the same text for both.
    shorter = np.minimum(first.sizes, second.sizes)
    in_both = (shorter > 0) & (abs(first.sizes - second.sizes) <= TEMPLATE_BYTES + MAX_SIZE_GAP * shorter)
    if not in_both.any():
        raise InputError("no document is the same text for both models. Give a --max-seq-len that fits the replies.")
    (own, own_pulls), (other, other_pulls) = first.among(in_both), second.among(in_both)
    return {
        "examples": int(in_both.sum()),
        "bits_per_byte": own,
        "against_bits_per_byte": other,
        "difference": own - other,
        "difference_interval": interval_around_mean((own - other + own_pulls - other_pulls).tolist()),
        "note": "the interval covers the choice of documents, and leaves out the luck of each model's seed",
    }
