"""Choose the next tokens from their logits, on the device and with no wait for it."""

from __future__ import annotations

import torch
from torch import Tensor

from minimind_ds.config.sampling import Sampling


def random_numbers(seed: int | None, count: int) -> Tensor:
    """One for each token of a reply, drawn beforehand, so that no reply depends on the others in its batch.

    None is a fresh seed. Stopped runs go on with these very numbers, so the generator may never change.
    """
    generator = torch.Generator()
    return torch.rand(count, generator=generator.manual_seed(generator.seed() if seed is None else seed))


def penalised(logits: Tensor, seen: Tensor, penalty: float) -> Tensor:
    """As in transformers (Keskar et al., 2019): the tokens of the prompt and of the reply so far become less likely."""
    return torch.where(seen, torch.where(logits > 0, logits / penalty, logits * penalty), logits)


def choose(logits: Tensor, sampling: Sampling, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """A token for each row of `logits` [rows, vocabulary], and its log-probability. `uniform` [rows] decides."""
    if sampling.is_greedy:
        highest, tokens = logits.max(-1)
        return tokens, highest - logits.logsumexp(-1)
    if not sampling.top_k and sampling.top_p == 1:
        return _draw((logits / sampling.temperature).softmax(-1), uniform)
    top, tokens = logits.topk(min(sampling.top_k or logits.shape[1], logits.shape[1]))  # likeliest first
    chances = ((top - top[:, :1]) / sampling.temperature).softmax(-1)
    # Nucleus sampling (Holtzman et al., 2020): a token is dropped if the likelier ones already add up to top_p.
    places, log_probabilities = _draw(chances * (chances.cumsum(-1) - chances < sampling.top_p), uniform)
    return tokens.gather(1, places[:, None])[:, 0], log_probabilities


def _draw(chances: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """Where each uniform number falls among its row's summed chances."""
    summed = chances.cumsum(-1)
    total = summed[:, -1:]
    places = torch.searchsorted(summed, (1 - uniform[:, None]) * total).clamp(max=chances.shape[1] - 1)
    return places[:, 0], (chances.gather(1, places) / total).log()[:, 0]
