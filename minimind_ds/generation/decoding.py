"""Decode many sequences together. Each may join, pause and leave at any time, whatever the others do."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from minimind_ds.config.precision import Precision
from minimind_ds.config.replies import Sampling
from minimind_ds.generation.cache import KeyValueCache, Stretch, on_device
from minimind_ds.model.transformer import Transformer
from minimind_ds.runtime import device as devices
from minimind_ds.runtime.cuda_graph import replayed


def random_numbers(seed: int | None, count: int) -> Tensor:
    """Draws one for each token of a reply beforehand, so that no reply depends on the others in its batch.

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
    """Returns where each uniform number falls among its row's summed chances."""
    summed = chances.cumsum(-1)
    total = summed[:, -1:]
    places = torch.searchsorted(summed, (1 - uniform[:, None]) * total).clamp(max=chances.shape[1] - 1)
    return places[:, 0], (chances.gather(1, places) / total).log()[:, 0]


# A GPU decodes this many tokens before the host looks at them. What a sequence writes past its end is thrown away.
TOKENS_A_WAIT = {"cpu": 1, "cuda": 16}
PREFILL_TOKENS = {"cpu": 1024, "cuda": 16384}  # at once
MAX_STRETCH_TOKENS = 1024  # a long prompt goes in parts, which keeps attention's memory linear
MIN_SHARED_TOKENS = 8
GRAPH_TOLERANCE = 0.02  # of a log-probability. The kernels are the same, so there should be no difference at all
MIN_TOKENS_FOR_A_GRAPH = 64  # shorter replies would not repay making it


@dataclass(eq=False)
class SequenceState:
    """A prompt, and what has been added to it so far."""

    tokens: list[int]
    end: int  # the length at which it is cut off
    randomness: np.ndarray
    is_running: bool = True  # false after a stop token or at its end, until `Batch.resume`
    written: list[int] = field(default_factory=list)  # the places in `tokens` that the model chose
    log_probability: float = 0.0  # of those tokens together
    cached: int = 0  # how many of `tokens` the cache has

    @classmethod
    def of(cls, prompt: Sequence[int], seed: int | None, new_tokens: int) -> SequenceState:
        return cls(list(prompt), len(prompt) + new_tokens, random_numbers(seed, new_tokens).numpy())


@dataclass(frozen=True)
class Decoder:
    """A model, and how it writes."""

    model: Transformer
    sampling: Sampling
    stop_ids: Collection[int]
    known_tokens: int  # only the ids below it have a text, so only those are chosen
    precision: Precision = "fp32"
    warn: Callable[[str], None] = lambda message: None

    def continuation(self, prompt: Sequence[int], seed: int | None = None) -> Iterator[int]:
        """The new tokens for one prompt as they come, without the stop token."""
        sequence = SequenceState.of(prompt, seed, self.sampling.max_new_tokens)
        batch = Batch(self, rows=1, longest=sequence.end)
        batch.add([sequence])
        while sequence.is_running:
            shown = len(sequence.tokens)
            batch.advance()
            yield from (token for token in sequence.tokens[shown:] if token not in self.stop_ids)


class Batch:
    """It decodes up to `rows` sequences of up to `longest` tokens. `sequences[i]` has row i of the cache.

    The cache holds all of a sequence's tokens but the last, which is the next step's input.
    """

    def __init__(self, decoder: Decoder, rows: int, longest: int) -> None:
        self.sequences: list[SequenceState] = []
        self._decoder = decoder
        self._device = device = decoder.model.device
        self._model = decoder.model.for_decoding(devices.DTYPES[decoder.precision])
        self._tokens_a_wait = min(TOKENS_A_WAIT[device.type], decoder.sampling.max_new_tokens)
        self._capacity = -(-(longest + self._tokens_a_wait) // 16) * 16  # CUDA's attention wants aligned masks
        self._cache = KeyValueCache(self._model, rows, self._capacity, devices.DTYPES[decoder.precision])
        # What a step reads. A CUDA graph needs it to stay at one address.
        self._inputs = torch.zeros(2, rows, dtype=torch.int64, device=device)  # each row's token, and its position
        self._uniform = torch.zeros(rows, device=device)
        has_penalty = decoder.sampling.repetition_penalty != 1
        self._seen = torch.zeros(rows, self._model.shape.vocab_size * has_penalty, dtype=torch.bool, device=device)
        self._wants_graph = decoder.sampling.max_new_tokens >= MIN_TOKENS_FOR_A_GRAPH
        self._graph: Callable[[], Tensor] | None = None

    @contextmanager
    def _computing(self) -> Iterator[None]:
        with torch.no_grad(), devices.autocast(self._device, self._decoder.precision):
            yield

    def add(self, sequences: Sequence[SequenceState]) -> None:
        """What several prompts share is computed once: a system prompt with its tools, or all of a group's prompt."""
        rows = range(len(self.sequences), len(self.sequences) + len(sequences))
        self.sequences += sequences
        alike: dict[tuple[int, ...], list[int]] = {}
        for row in rows:
            alike.setdefault(tuple(self.sequences[row].tokens[:-1]), []).append(row)
        first, *others = leaders = [same[0] for same in alike.values()]
        shared = len(os.path.commonprefix(list(alike)))  # type: ignore[arg-type]
        if others and shared >= MIN_SHARED_TOKENS:
            self._fill({first: shared})
            self._copy(first, others)
        self._fill({row: len(self.sequences[row].tokens) - 1 for row in leaders})
        for leader, *followers in alike.values():
            self._copy(leader, followers)
        self._note_seen(rows)

    def resume(self, sequences: Collection[SequenceState]) -> None:
        """Go on with paused sequences, to which tokens have been added."""
        rows = [row for row, sequence in enumerate(self.sequences) if sequence in sequences]
        self._fill({row: len(self.sequences[row].tokens) - 1 for row in rows})
        self._note_seen(rows)
        for sequence in sequences:
            sequence.is_running = True

    def remove(self, sequence: SequenceState) -> None:
        """The last row takes its place, so that the rows in use stay together."""
        row, last = self.sequences.index(sequence), len(self.sequences) - 1
        if row != last:
            self.sequences[row] = self.sequences[last]
            self._copy(last, [row])
            self._seen[row] = self._seen[last]
        self.sequences.pop()

    def advance(self) -> list[SequenceState]:
        """Let every running sequence write on. Returns those that have stopped."""
        inputs = np.zeros(self._inputs.shape, np.int64)
        uniform = np.zeros((self._tokens_a_wait, len(self._uniform)), np.float32)
        for row, sequence in enumerate(self.sequences):
            # A paused sequence idles on its last cached token, and whatever it writes is overwritten later.
            inputs[:, row] = sequence.tokens[sequence.cached], sequence.cached
            numbers = sequence.randomness[len(sequence.written) :][: self._tokens_a_wait]
            uniform[: len(numbers), row] = numbers
        self._inputs.copy_(torch.from_numpy(inputs), non_blocking=True)
        results = []
        with self._computing():
            step = self._step_for(longest=int(inputs[1].max()) + 1)
            for numbers_now in on_device(uniform, self._device):
                self._uniform.copy_(numbers_now)
                results.append(step().clone())  # a graph writes each result to the same place
        by_row = torch.stack(results).permute(2, 0, 1).cpu().tolist()  # the one wait for the device
        running = [
            (sequence, new) for sequence, new in zip(self.sequences, by_row, strict=False) if sequence.is_running
        ]
        for sequence, new in running:
            self._append(sequence, new)
        return [sequence for sequence, _ in running if not sequence.is_running]

    def _append(self, sequence: SequenceState, new: list[list[float]]) -> None:
        for token, log_probability in new:
            sequence.cached = len(sequence.tokens)
            sequence.written.append(len(sequence.tokens))
            sequence.tokens.append(int(token))
            sequence.log_probability += log_probability
            if token in self._decoder.stop_ids or len(sequence.tokens) >= sequence.end:
                sequence.is_running = False
                return

    def _step_for(self, longest: int) -> Callable[[], Tensor]:
        """A CPU computes only what is in use. A GPU computes the whole cache, so that its shapes never change."""
        if self._device.type == "cpu":
            return lambda: self._step(len(self.sequences), longest + self._tokens_a_wait - 1)
        # Not kept on `self`: that cycle would hold the cache in memory until the garbage collector runs.
        step = functools.partial(self._step, len(self._uniform), self._capacity)
        if self._wants_graph:
            inputs = self._inputs.clone()
            agree = functools.partial(torch.isclose, rtol=0, atol=GRAPH_TOLERANCE, equal_nan=True)
            graph = replayed("decoding", step, agree, self._decoder.warn, undo=lambda: self._inputs.copy_(inputs))
            self._wants_graph, self._graph = False, graph
        return self._graph or step

    def _step(self, rows: int, longest: int) -> Tensor:
        """One token for each of the first rows. Returns [2, rows]: the tokens, and their log-probabilities."""
        (tokens, positions), sampling = self._inputs[:, :rows], self._decoder.sampling
        known = self._decoder.known_tokens
        logits = self._model.lm_head(self._cache.decode(tokens, positions, longest))[:, :known]
        if sampling.repetition_penalty != 1:
            seen = self._seen[:rows].scatter_(1, tokens[:, None], True)
            logits = penalised(logits, seen[:, :known], sampling.repetition_penalty)
        chosen, log_probabilities = choose(logits, sampling, self._uniform[:rows])
        tokens.copy_(chosen)
        positions.add_(1)
        return torch.stack([chosen.float(), log_probabilities])  # ids below 2^24 are exact in fp32

    def _fill(self, lengths: dict[int, int]) -> None:
        """Bring these rows of the cache up to those lengths."""
        while rows := [row for row, length in lengths.items() if length > self.sequences[row].cached]:
            behind = {row: lengths[row] - self.sequences[row].cached for row in rows}
            # The longest first, so that the stretches that go together are about equally long.
            rows.sort(key=behind.__getitem__, reverse=True)
            stretches: list[Stretch] = []
            width = min(behind[rows[0]], MAX_STRETCH_TOKENS)
            for row in rows[: max(1, PREFILL_TOKENS[self._device.type] // width)]:
                sequence = self.sequences[row]
                stretches.append(
                    Stretch(row, sequence.cached, sequence.tokens[sequence.cached :][: min(width, behind[row])])
                )
                sequence.cached += len(stretches[-1].tokens)
            with self._computing():
                self._cache.extend(stretches)

    def _copy(self, source: int, targets: list[int]) -> None:
        if targets:
            self._cache.copy(source, targets, self.sequences[source].cached)
        for row in targets:
            self.sequences[row].cached = self.sequences[source].cached

    def _note_seen(self, rows: Sequence[int]) -> None:
        if self._seen.shape[1]:
            seen = np.zeros((len(rows), self._seen.shape[1]), np.bool_)
            for place, row in enumerate(rows):
                seen[place, self.sequences[row].tokens] = True
            self._seen[on_device(np.array(rows, np.int64), self._device)] = on_device(seen, self._device)
