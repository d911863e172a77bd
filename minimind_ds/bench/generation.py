"""The `generation` suite: reply tokens a second on a file of prompts, for us and for the peers."""

from __future__ import annotations

import runpy
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from minimind_ds.bench.workload import Workload, matmul_flops, memory_bandwidth
from minimind_ds.config.precision import Precision
from minimind_ds.config.replies import Sampling
from minimind_ds.data.read.documents import Conversation
from minimind_ds.data.sample.examples import Texts
from minimind_ds.data.tokenize.chat import ChatFormat
from minimind_ds.generation.decoding import Decoder
from minimind_ds.generation.episode import Request
from minimind_ds.generation.local import LocalBackend
from minimind_ds.model.folder import write_model_folder
from minimind_ds.model.shape import ModelShape
from minimind_ds.model.transformer import Transformer, initial_weights
from minimind_ds.runtime import device as devices

OURS = "minimind-ds"
PROMPTS, PROMPT_TOKENS = 128, (20, 60)
# The weights are random, so one token in 55 is declared a stop token. That gives replies of about 50 tokens.
STOP_EVERY = 55
SAMPLING = Sampling(max_new_tokens=128, temperature=1.0, top_k=0, top_p=1.0)
Lengths = list[tuple[int, int]]  # of each prompt and its reply
Trial = Callable[[], int]  # it answers all prompts, and returns the number of reply tokens


@dataclass(frozen=True)
class Task:
    """What every contender gets."""

    model_folder: Path
    prompts: list[list[int]]
    stop_ids: list[int]
    sampling: Sampling
    device: torch.device
    precision: Precision


def _contenders(
    workload: Workload, peers: Path | None, device: torch.device, precision: Precision, cleanup: ExitStack
) -> tuple[dict[str, Trial], Lengths]:
    assert isinstance(workload.sampler.examples, Texts)
    tokenizer, shape, chance = workload.sampler.examples.store.tokenizer, workload.shape, np.random.default_rng(0)
    lengths = chance.integers(*PROMPT_TOKENS, PROMPTS, endpoint=True)
    prompts = [chance.integers(tokenizer.size, size=length).tolist() for length in lengths]
    stop_ids = list(range(0, shape.vocab_size, STOP_EVERY))  # the peers also sample rows that have no text
    task, weights = (
        Task(workload.folder / "generator", prompts, stop_ids, SAMPLING, device, precision),
        initial_weights(shape, 0),
    )
    decoder = Decoder(Transformer(shape, weights, device), SAMPLING, set(stop_ids), tokenizer.size, precision)
    backend = LocalBackend(decoder, ChatFormat(tokenizer), devices.total_memory(device, 1) // 4)
    requests = [Request(Conversation([]), seed, prompt) for seed, prompt in enumerate(prompts)]
    trials: dict[str, Trial] = {OURS: lambda: sum(one.reply_tokens for _, one in backend.episodes(requests))}
    if peers:
        task.model_folder.mkdir()
        write_model_folder(task.model_folder, shape, weights, tokenizer, stop_ids, {})
        trials.update(runpy.run_path(str(peers / "generators.py"))["contenders"](task, cleanup))
    # This run also pays for the process's one-time set-up, which would else fall on whoever went first.
    return trials, [(len(one.prompt), one.reply_tokens) for _, one in backend.episodes(requests)]


def ceiling(shape: ModelShape, lengths: Lengths, flops: float, bandwidth: float, number_bytes: int) -> float:
    """Reply tokens a second, if all prompts are one batch and each pass waits only for matmuls or only for memory."""
    prompts, replies = np.array(lengths).T
    head_flops = 2 * shape.vocab_size * shape.hidden_size

    def forward_flops(context: float) -> float:
        return shape.flops_per_token(context) / 3

    seconds = sum(length * (forward_flops(length / 2) - head_flops) for length in prompts) / flops
    for step in range(replies.max()):
        contexts = prompts[replies > step] + step
        numbers = shape.parameters + contexts.sum() * 2 * shape.layers * shape.kv_heads * shape.head_dim
        seconds += max(sum(map(forward_flops, contexts)) / flops, numbers * number_bytes / bandwidth)
    return float(replies.sum() / seconds)


def generation(
    workload: Workload,
    peers: Path | None,
    device: torch.device,
    precision: Precision,
    repeats: int,
    say: Callable[[str], None],
) -> dict[str, Any]:
    """The contenders take turns in this process. The prompts' time counts, and their tokens do not."""
    devices.tune_host(device, 1)
    dtype = devices.DTYPES[precision]
    rates: dict[str, list[float]] = {}
    with ExitStack() as cleanup:
        contenders, lengths = _contenders(workload, peers, device, precision, cleanup)
        for _ in range(repeats):
            for name, trial in contenders.items():
                began = time.perf_counter()
                tokens = trial()
                rates.setdefault(name, []).append(tokens / (time.perf_counter() - began))
                say(f"{name}: {rates[name][-1]:,.0f} reply tokens/s, {tokens / PROMPTS:.0f} a reply")
    medians = {name: statistics.median(own) for name, own in rates.items()}
    best = ceiling(workload.shape, lengths, matmul_flops(device, dtype), memory_bandwidth(device), dtype.itemsize)
    ratios = {"share of the ceiling": medians[OURS] / best}
    for peer in dict.fromkeys(name.partition(",")[0] for name in rates if name != OURS):
        ratios[f"over {peer} at its best"] = medians[OURS] / max(
            rate for name, rate in medians.items() if name.startswith(peer)
        )
    return {"reply_tokens_per_second": rates, "ceiling": best, "ratios": ratios}
