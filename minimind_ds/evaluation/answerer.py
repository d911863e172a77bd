"""Answer every prompt of some files and score the replies, in the input's order and in flat memory."""

from __future__ import annotations

import functools
import hashlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from tqdm import tqdm

from minimind_ds.config.replies import ReplySettings, Sampling, is_server
from minimind_ds.config.settings import templates_among
from minimind_ds.data.read.corpus import Corpus
from minimind_ds.data.read.documents import PromptRecord
from minimind_ds.data.read.listing import Selection
from minimind_ds.errors import InputError, RunError
from minimind_ds.files import json_digest
from minimind_ds.generation.episode import DEFAULT_MAX_TURNS, Backend, Episode, Request, seed_of
from minimind_ds.objectives.groups import Group
from minimind_ds.rewards.expected import usable_prompts
from minimind_ds.rewards.scoring import Progress, Rewards
from minimind_ds.runtime import launch_env
from minimind_ds.runtime.cluster import Cluster, join
from minimind_ds.runtime.signals import StopRequest
from minimind_ds.tools.toolbox import Toolbox

EPISODES_AT_ONCE = 2048  # on a rank. They are several batches' worth, so that free rows can be filled again
EPISODES_BETWEEN_EXCHANGES = 512  # with several ranks, whose results reach the first one only then
ROUNDS_AT_ONCE = 16  # of a server's concurrent requests. A kill loses the replies that wait behind a slow one
CACHE_SHARE = {"cpu": 0.1, "cuda": 0.4}  # of the device's memory
EXCHANGE = ("prompt_template", "reply_template")

Warn = Callable[[str], None]
Replying = TypeVar("Replying", bound=ReplySettings)


class Answer(NamedTuple):
    """What became of one prompt."""

    number: int  # among the usable prompts, from 0
    record: PromptRecord
    group: Group | None
    failure: Episode | None = None  # the episode that says why there is no group


def joined_ranks() -> AbstractContextManager[Cluster]:
    """Meets the other ranks, if a launcher has started any."""
    return join(StopRequest()) if launch_env.under_launcher() else nullcontext(Cluster())


class PromptFiles:
    """They are read through once at the start, so that a bad record is found before any work is done."""

    def __init__(self, settings: ReplySettings, toolbox: Toolbox | None, say: Warn) -> None:
        self._corpus = Corpus(settings.data, settings, Selection(settings.purpose), as_prompts=True)
        self._rewards, self._tools = settings.reward, toolbox.schemas if toolbox else []
        self.paths = [file.path for file in self._corpus.files]
        self.count = self.rows = self.longest_cell = 0
        self.input_columns: list[str] = []
        self._corpus.on_record = self._measure
        self.columns: dict[str, None] = {}  # a reward may count on one that only some records have
        digest = hashlib.sha256()
        for _, record in self.numbered():
            self.count += 1
            self.columns |= dict.fromkeys(record.columns)
            digest.update(
                json_digest([record.conversation.messages, record.conversation.tools, record.columns]).encode()
            )
        self.digest = digest.hexdigest()[:16]
        self._corpus.on_record = lambda value: None
        files = self._corpus.file_account()
        for message in self._corpus.tally.warnings() + files.other_warnings:
            say(f"warning: {message}")
        for message in self._corpus.tally.counted(warns=False) + files.notes():
            say(f"note: {message}")

    def _measure(self, value: Any) -> None:
        row = _as_row(value)
        self.rows += 1
        for place, name in enumerate(names := list(row) if not row.keys() <= set(self.input_columns) else []):
            if name not in self.input_columns:  # earlier rows may lack an unnamed column, which keeps its place
                later = (self.input_columns.index(one) for one in names[place:] if one in self.input_columns)
                self.input_columns.insert(next(later, len(self.input_columns)), name)
        self.longest_cell = max([self.longest_cell, *(len(str(cell)) for cell in row.values())])

    def input_rows(self) -> Iterator[tuple[dict[str, Any], int | None]]:
        """Every record as it stands, with its prompt's number if it has anything to ask."""
        passed: list[Any] = []
        self._corpus.on_record = passed.append
        for number, _ in self.numbered():
            yield from ((_as_row(value), None) for value in passed[:-1])
            yield _as_row(passed[-1]), number
            passed.clear()
        yield from ((_as_row(value), None) for value in passed)

    def numbered(self) -> Iterator[tuple[int, PromptRecord]]:
        return enumerate(usable_prompts(self._corpus, self._rewards, self._tools, activity=None))


def _as_row(record: Any) -> dict[str, Any]:
    return record if isinstance(record, dict) else {"prompt": record}


class Answerer:
    """Holds the prompts, the rewards and the tools, which any number of models may then be tried with."""

    def __init__(
        self, settings: ReplySettings, defaults: Sampling, cluster: Cluster, say: Warn, cleanup: ExitStack
    ) -> None:
        self._settings, self._defaults, self._cluster, self._say = settings, defaults, cluster, say
        self._rewards = cleanup.enter_context(closing(Rewards(settings.reward, settings.reward_weights)))
        self.toolbox = None
        if settings.tools:
            self.toolbox = cleanup.enter_context(closing(Toolbox(settings.tools, settings.tool_timeout)))
        self._at_once = ROUNDS_AT_ONCE * settings.concurrency if is_server(settings.model) else EPISODES_AT_ONCE
        self._length_warning: Callable[[int], str | None] = lambda positions: None

    def prompt_files(self) -> PromptFiles:
        return PromptFiles(self._settings, self.toolbox, self._say)

    def _warn(self, message: str) -> None:
        self._say(f"warning: {message}")

    def open_model(self, name: str) -> tuple[Backend, Callable[[], str]]:
        """The model, and what gives the words by which it is known again."""
        settings, turns = self._settings, self._settings.max_turns or DEFAULT_MAX_TURNS
        sampling = settings.sampling(self._defaults, name)
        if is_server(name):
            from minimind_ds.generation.remote import RemoteBackend

            backend = RemoteBackend(name, settings, sampling, self.toolbox, turns, self._warn)
            # Not by its address: a server that was started again may have another.
            return backend, lambda: str(settings.api_model)
        from minimind_ds.generation.choosing import constrained_decoder_for
        from minimind_ds.generation.loaded_model import LoadedModel, may_chat
        from minimind_ds.generation.local import LocalBackend
        from minimind_ds.runtime import device as devices
        from minimind_ds.tools.calls import require_tool_template

        own_device = self._cluster.device if launch_env.under_launcher() else None
        loaded = LoadedModel(
            name, settings.tokenizer, self._warn, settings.thinking, own_device, settings.precision, settings.model_code
        )
        if self.toolbox:
            require_tool_template(loaded.chat)
        if not may_chat(loaded.saved, loaded.tokenizer):
            self._warn(f"{name} was not fine-tuned to chat, and the prompts are given to it in a chat template")
        device = loaded.model.device
        room = int(CACHE_SHARE[device.type] * devices.total_memory(device, self._cluster.local_size))
        self._length_warning = loaded.saved.length_warning
        if constrained := constrained_decoder_for(loaded, settings):
            return constrained, loaded.saved.digest
        decoder = loaded.decoder(sampling, loaded.chat.stop_ids)
        return LocalBackend(decoder, loaded.chat, room, self.toolbox, turns), loaded.saved.digest

    def answers(
        self, backend: Backend, files: PromptFiles, is_wanted: Callable[[int], bool] = lambda number: True
    ) -> Iterator[Answer]:
        """Yields them in the input's order, on every rank."""
        prompts = (numbered for numbered in files.numbered() if is_wanted(numbered[0]))
        cluster = self._cluster
        if cluster.size == 1:
            for some in _in_lots(prompts, max(1, self._at_once // self._settings.samples)):
                yield from self._answers_to(some, backend, files)
            return
        for some in _in_lots(prompts, cluster.size * max(1, EPISODES_BETWEEN_EXCHANGES // self._settings.samples)):
            own = some[cluster.rank :: cluster.size]
            answers: list[Answer] = cluster.run_on_all(functools.partial(list, self._answers_to(own, backend, files)))
            # Every rank has the records, whose fields may be of any type.
            results = cluster.gather({answer.number: (answer.group, answer.failure) for answer in answers})
            for place, (number, record) in enumerate(some):
                yield Answer(number, record, *results[place % cluster.size][number])

    def _answers_to(
        self, prompts: Sequence[tuple[int, PromptRecord]], backend: Backend, files: PromptFiles
    ) -> Iterator[Answer]:
        samples, seed = self._settings.samples, self._settings.seed or 0
        requests = [
            Request(record.conversation, seed_of(seed, 0, record.conversation, sample))
            for _, record in prompts
            for sample in range(samples)
        ]
        ended: dict[int, Episode] = {}
        with closing(backend.episodes(requests)) as coming:  # type: ignore[type-var]
            for place, (number, record) in enumerate(prompts):
                own = range(place * samples, (place + 1) * samples)
                while not all(one in ended for one in own):
                    ended.update([next(coming)])
                yield self._answer(number, record, [ended.pop(one) for one in own], files)

    def _answer(self, number: int, record: PromptRecord, episodes: list[Episode], files: PromptFiles) -> Answer:
        if failed := next((episode for episode in episodes if episode.failure), None):
            return Answer(number, record, None, failed)
        if too_long := self._length_warning(max(len(one.prompt) + len(one.tokens) - 1 for one in episodes)):
            self._warn(f"{record.place}: {too_long}")
            self._length_warning = lambda positions: None
        filled = replace(record, columns=files.columns | record.columns)
        return Answer(number, record, Group.scored(filled, episodes, self._rewards, bool(self.toolbox), Progress()))


def with_own_templates(settings: Replying) -> Replying:
    """Adds the templates that the model was trained by, unless flags give others or the data lacks their fields."""
    if not settings.data or templates_among(dict(settings)) or is_server(settings.model):
        return settings
    from minimind_ds.model.folder import TEMPLATES, open_model

    templates = open_model(settings.model).trained.get(TEMPLATES, {})
    choices = [templates]
    if settings.reads_prompts:  # only a reward needs the answers, which new questions may lack
        wanted = (EXCHANGE, EXCHANGE[:1]) if settings.reward else (EXCHANGE[:1],)
        choices = [{name: templates.get(name) for name in names} for names in wanted]
    for choice in filter(lambda choice: any(choice.values()), choices):
        candidate = settings.model_copy(update=choice)
        with suppress(InputError):
            strict = candidate.model_copy(update={"skip_bad": False})
            Corpus(
                settings.data, strict, Selection(settings.purpose), as_prompts=settings.reads_prompts
            ).check_first_record()
            return candidate
    return settings


def _in_lots(items: Iterable[tuple[int, PromptRecord]], size: int) -> Iterator[list[tuple[int, PromptRecord]]]:
    items = iter(items)
    while lot := list(itertools.islice(items, size)):
        yield lot


PLAIN_LINE_SECONDS = 10
MAX_NAMED_FAILURES = 10
MAX_FAILURES_IN_A_ROW = 50


def watched(
    answers: Iterable[Answer], total: int, done: int, say: Callable[[str], None], speaks: bool, first_new: int = 0
) -> Iterator[Answer]:
    """A bar on a terminal, and elsewhere a line now and then. A server that has gone away ends the command.

    Prompts before `first_new` have failed before, so their failing again says nothing about the server.
    """
    failures = in_a_row = 0
    last_line = time.monotonic()
    with tqdm(total=total, initial=done, unit=" prompts", leave=False, disable=None if speaks else True) as bar:
        for count, answer in enumerate(answers, done + 1):
            bar.update()
            if bar.disable and time.monotonic() - last_line > PLAIN_LINE_SECONDS:
                last_line = time.monotonic()
                say(f"{count:,} of {total:,} prompts")
            in_a_row = (
                in_a_row + 1 if answer.failure and answer.failure.is_refused and answer.number >= first_new else 0
            )
            if answer.failure:
                failures += 1
                if failures <= MAX_NAMED_FAILURES:
                    bar.clear()
                    say(
                        f"warning: no reply to prompt {answer.number} ({answer.record.place}): {answer.failure.failure}"
                    )
            yield answer
            if in_a_row >= MAX_FAILURES_IN_A_ROW:
                raise RunError(
                    f"the server has failed on {in_a_row} prompts in a row, as the warnings say. Run the same command "
                    "once that is mended."
                )
