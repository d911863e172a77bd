"""Run episodes on a model in this process. `generate`, `eval` and GRPO all do it here."""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass

from minimind_ds.data.read.formats import BadRecord
from minimind_ds.data.tokenize.chat import ChatFormat
from minimind_ds.errors import Paused, RunError
from minimind_ds.generation.decoding import Batch, Decoder, SequenceState
from minimind_ds.generation.episode import DEFAULT_MAX_TURNS, Episode, Request
from minimind_ds.runtime import device as devices
from minimind_ds.tools.calls import Call, parse_turn
from minimind_ds.tools.functions import Result
from minimind_ds.tools.toolbox import Toolbox, result_messages

MAX_ROWS = {"cpu": 256, "cuda": 512}  # above which a device is no faster. See `MAX_DECODED_TOKENS` for experts
REFILL_SHARE = 0.125  # of the rows, that must be free before new prompts join: they are read faster together
TOOL_POLL_SECONDS = 0.1
NO_ROOM = Result.error("the result is too long")


@dataclass
class _Running:
    """An episode that has a row of the batch."""

    place: int  # among the requests
    episode: Episode
    turn_start: int  # in its sequence's tokens
    calls: Sequence[Call] = ()
    results: Future[list[Result]] | None = None  # while it waits for tools


@dataclass
class LocalBackend:
    """`cache_bytes` is the most that keys and values may take. It is lowered for good if memory runs out."""

    decoder: Decoder
    chat: ChatFormat
    cache_bytes: int
    toolbox: Toolbox | None = None
    max_turns: int = DEFAULT_MAX_TURNS
    should_stop: Callable[[], object] = lambda: None

    def episodes(self, requests: Sequence[Request]) -> Iterator[tuple[int, Episode]]:
        """Each as it ends, with the place of its request. After a stop request it raises `Paused`."""
        left: dict[int, Request] = {}
        for place, request in enumerate(requests):
            is_repeat = place - 1 in left and request.conversation is left[place - 1].conversation
            try:
                left[place] = request._replace(tokens=left[place - 1].tokens if is_repeat else self._prompt(request))
            except BadRecord as problem:
                yield place, Episode(failure=str(problem))
        model = self.decoder.model
        while left:
            longest = max(len(request.tokens) for request in left.values()) + self.decoder.sampling.max_new_tokens
            row_bytes = longest * model.shape.cache_bytes_per_token
            rows = max(1, min(len(left), MAX_ROWS[model.device.type], self.cache_bytes // row_bytes))
            try:
                for place, episode in self._run(deque(left.items()), rows, longest):
                    del left[place]
                    yield place, episode
                return
            except (RuntimeError, MemoryError) as error:
                if not devices.is_out_of_memory(error):
                    raise
            if rows == 1:
                raise RunError("out of memory while sampling a single reply. Lower --max-new-tokens.")
            self.cache_bytes = rows // 2 * row_bytes
            self.decoder.warn(f"out of memory: sampling {rows // 2} replies at once. The replies stay the same.")
            gc.collect()
            devices.release_memory(model.device)

    def _prompt(self, request: Request) -> Sequence[int]:
        tokens = request.tokens or self.chat.prompt_ids(request.conversation.messages, request.conversation.tools)
        new, positions = self.decoder.sampling.max_new_tokens, self.decoder.model.shape.max_positions
        if len(tokens) + new - 1 > positions:
            raise BadRecord(
                f"its {len(tokens):,} tokens and --max-new-tokens {new:,} are over the model's {positions:,} positions"
            )
        return tokens

    def _run(self, waiting: deque[tuple[int, Request]], rows: int, longest: int) -> Iterator[tuple[int, Episode]]:
        """All episodes share one batch. While some wait for a tool the others write on, and new ones fill free rows."""
        batch = Batch(self.decoder, rows, longest)
        running: dict[SequenceState, _Running] = {}
        while waiting or running:
            if self.should_stop():
                raise Paused("stopped while sampling. The same command goes on.")
            free = min(len(waiting), rows - len(running))
            if free and free >= min(len(waiting), rows * REFILL_SHARE):
                joining = dict(self._started(*waiting.popleft()) for _ in range(free))
                running |= joining
                batch.add(list(joining))

            if any(sequence.is_running for sequence in running):
                ended = [sequence for sequence in batch.advance() if not self._after_turn(sequence, running[sequence])]
            else:
                ended = []
                wait([one.results for one in running.values() if one.results], TOOL_POLL_SECONDS, FIRST_COMPLETED)

            answered = [sequence for sequence, one in running.items() if one.results and one.results.done()]
            going_on = {sequence for sequence in answered if self._after_tools(sequence, running[sequence])}
            if going_on:
                batch.resume(going_on)
            for sequence in [*ended, *(sequence for sequence in answered if sequence not in going_on)]:
                batch.remove(sequence)
                yield _finished(sequence, running.pop(sequence))

    def _started(self, place: int, request: Request) -> tuple[SequenceState, _Running]:
        sequence = SequenceState.of(request.tokens, request.seed, self.decoder.sampling.max_new_tokens)
        return sequence, _Running(place, Episode(prompt=list(request.tokens)), turn_start=len(request.tokens))

    def _after_turn(self, sequence: SequenceState, running: _Running) -> bool:
        """Record the turn that has ended, and start its calls. Returns whether the episode goes on."""
        episode, tokens = running.episode, sequence.tokens[running.turn_start :]
        episode.is_cut = tokens[-1] not in self.decoder.stop_ids
        text = self.chat.opened_thought + self.chat.tokenizer.decode(tokens if episode.is_cut else tokens[:-1])
        if self.toolbox is None or episode.is_cut:
            episode.messages.append({"role": "assistant", "content": text})
            return False
        message, running.calls = parse_turn(text)
        episode.messages.append(message)
        if running.calls and episode.turns < self.max_turns:
            running.results = self.toolbox.submit(running.calls)
        episode.is_cut = bool(running.calls) and running.results is None
        return running.results is not None

    def _after_tools(self, sequence: SequenceState, running: _Running) -> bool:
        """Add the results to the sequence. Returns whether they leave room for another turn."""
        assert running.results is not None
        found, running.results = running.results.result(), None
        for results in (found, [NO_ROOM] * len(found)):
            tokens = self.chat.result_ids(result_messages(running.calls, results))
            if len(sequence.tokens) + len(tokens) < sequence.end:
                running.episode.add_results(running.calls, results)
                sequence.tokens += tokens
                running.turn_start = len(sequence.tokens)
                return True
        running.episode.is_cut = True
        return False


def _finished(sequence: SequenceState, running: _Running) -> tuple[int, Episode]:
    episode, written = running.episode, set(sequence.written)
    episode.tokens = sequence.tokens[len(episode.prompt) :]
    episode.is_written = [place in written for place in range(len(episode.prompt), len(sequence.tokens))]
    episode.reply_tokens, episode.log_probability = len(written), sequence.log_probability
    return running.place, episode
