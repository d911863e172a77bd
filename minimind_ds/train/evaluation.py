"""Held-out loss, perplexity and bits per byte, and a sample of what the model writes."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from minimind_ds.config.batch import BatchSize
from minimind_ds.config.precision import Precision
from minimind_ds.data.chat import ChatFormat
from minimind_ds.data.collate import collate
from minimind_ds.data.documents import IGNORE, Documents
from minimind_ds.data.layout import lay_out
from minimind_ds.data.sampler import Sampler
from minimind_ds.data.tokenizer import Tokenizer
from minimind_ds.model.generation import Sampling, generate
from minimind_ds.model.transformer import Transformer
from minimind_ds.objectives.next_token import summed_loss
from minimind_ds.train.cluster import Cluster
from minimind_ds.train.device import autocast

SAMPLE = Sampling(max_new_tokens=48, temperature=0.7, seed=0)
PROMPT_TOKENS = 8
MAX_LOG_PERPLEXITY = 700  # exp overflows above it


@torch.no_grad()
def evaluate(
    model: Transformer,
    documents: Documents,
    tokenizer: Tokenizer,
    cluster: Cluster,
    micro_batch_size: int,
    precision: Precision,
    should_stop: Callable[[], object] = lambda: None,
) -> dict[str, float] | None:
    """None if any rank was told to stop. `model` is a whole copy, so the ranks meet only at the end."""
    size = BatchSize(micro_batch_size * cluster.size, micro_batch_size, cluster.size)
    loss = torch.zeros((), dtype=torch.float64, device=cluster.device)
    text_bytes, stopped = 0, False
    for step in Sampler(documents, seed=0).epoch_steps(size.rows_per_step):
        if stopped := bool(should_stop()):
            break
        for layout in lay_out(step.rows, size, "packed", documents.max_seq_len)[cluster.rank]:
            if layout.rows:
                batch = collate(layout, documents)
                text_bytes += int(tokenizer.token_bytes[batch.targets[batch.targets != IGNORE].numpy()].sum())
                with autocast(cluster.device, precision):
                    loss += summed_loss(model, batch.to(cluster.device))
    ranks = cluster.exchange(stopped=stopped, text_bytes=text_bytes, nats=float(loss))
    if any(ranks["stopped"]):
        return None
    nats, all_bytes = sum(ranks["nats"]), sum(ranks["text_bytes"])
    mean = nats / documents.targets
    return {
        "loss": mean,
        "perplexity": math.exp(min(mean, MAX_LOG_PERPLEXITY)),
        "bits_per_byte": nats / math.log(2) / max(1, all_bytes),
        "tokens": documents.targets,
    }


def sample_text(model: Transformer, documents: Documents, tokenizer: Tokenizer) -> str:
    """Continue the start of a held-out text, or answer the first question of a held-out conversation."""
    document, _, length = Sampler(documents, seed=0).window(0, 0)[0][0].tolist()
    inputs, targets = documents.read(document, 0, length)
    if documents.store.kind == "chat":
        prompt, stop_ids = inputs[: int((targets != IGNORE).argmax()) + 1].tolist(), ChatFormat(tokenizer).stop_ids
    else:
        prompt, stop_ids = inputs[:PROMPT_TOKENS].tolist(), tokenizer.stop_ids
    written = generate(model, prompt, SAMPLE, stop_ids, tokenizer.size)
    return tokenizer.decode([*(prompt[1:] if documents.store.kind == "text" else prompt[-64:]), *written])
