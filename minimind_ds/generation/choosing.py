"""Reply with the likeliest of some given labels, and say how sure the model is.

The labels' tokens form a tree. Where it forks, the model's chances are shared among the branches alone, so the labels'
chances add up to 1. A best-first search then finds the likeliest label, and mostly needs only a few forks.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator, Sequence

import torch

from minimind_ds.config.replies import ReplySettings
from minimind_ds.data.read.documents import Conversation, Message
from minimind_ds.data.read.formats import NOT_UNICODE, BadRecord
from minimind_ds.data.sample.labels import SHOUTING
from minimind_ds.errors import InputError
from minimind_ds.generation.episode import Episode, Request
from minimind_ds.generation.loaded_model import LoadedModel
from minimind_ds.model.attention import DocumentBounds
from minimind_ds.model.folder import LABELS, LOWERS_SHOUTING
from minimind_ds.runtime import device as devices

POSITIONS_AT_ONCE = {"cpu": 2048, "cuda": 32768}
Tokens = tuple[int, ...]
Frontier = list[tuple[float, Tokens]]  # a heap of the branches not yet followed, each after minus its log-probability


class Chooser:
    """It stands in for a model that writes freely."""

    def __init__(self, loaded: LoadedModel, labels: Sequence[str], lowers_shouting: bool = False) -> None:
        """With `lowers_shouting`, runs of words in capitals are put in lower case, since the model has met none."""
        self._loaded, self._lowers_shouting = loaded, lowers_shouting
        self._model = loaded.model.for_decoding(devices.DTYPES[loaded.precision])
        self._labels = {self._tokens_of(label): label for label in labels}
        # By the tokens so far, those that may follow.
        self._following: dict[Tokens, dict[int, None]] = {}
        for tokens in self._labels:
            for place, token in enumerate(tokens):
                self._following.setdefault(tokens[:place], {})[token] = None
        self._columns = {token: column for column, token in enumerate({one for label in self._labels for one in label})}

    def _tokens_of(self, label: str) -> Tokens:
        """With the token that closes a reply, so that no label is the start of another."""
        chat = self._loaded.chat
        exchange = Conversation([{"role": "user", "content": "?"}, {"role": "assistant", "content": label}])
        [(tokens, is_reply)] = chat.encode([chat.render(exchange)])
        return tuple(tokens[is_reply].tolist())

    def _to_next_fork(self, tokens: Tokens) -> Tokens:
        while len(following := self._following.get(tokens, ())) == 1:
            tokens = (*tokens, *following)
        return tokens

    def _prompt(self, conversation: Conversation) -> list[int]:
        messages: list[Message] = conversation.messages
        if self._lowers_shouting:
            *earlier, last = messages
            messages = [*earlier, last | {"content": SHOUTING.sub(lambda found: found[0].lower(), last["content"])}]
        tokens = self._loaded.chat.prompt_ids(messages, conversation.tools)
        if len(tokens) + max(map(len, self._labels)) > (most := self._loaded.model.shape.max_positions):
            raise BadRecord(f"its {len(tokens):,} tokens and a label are over the model's {most:,} positions")
        return tokens

    def episodes(self, requests: Sequence[Request]) -> Iterator[tuple[int, Episode]]:
        """Each as it ends, with the place of its request."""
        prompts: dict[int, list[int]] = {}
        for place, request in enumerate(requests):
            try:
                prompts[place] = self._prompt(request.conversation)
            except BadRecord as problem:
                yield place, Episode(failure=str(problem))
        frontiers: dict[int, Frontier] = {place: [(0.0, self._to_next_fork(()))] for place in prompts}
        while frontiers:
            best = {place: heapq.heappop(frontier) for place, frontier in frontiers.items()}
            forks = [place for place in best if best[place][1] not in self._labels]
            for place, logits in zip(
                forks, self._logits([prompts[one] + list(best[one][1]) for one in forks]), strict=True
            ):
                cost, tokens = best[place]
                following = list(self._following[tokens])
                shares = logits[[self._columns[token] for token in following]].log_softmax(0).tolist()
                for token, share in zip(following, shares, strict=True):
                    heapq.heappush(frontiers[place], (cost - share, self._to_next_fork((*tokens, token))))
            for place in sorted(best.keys() - forks):
                del frontiers[place]
                yield place, self._episode(prompts[place], *best[place])

    def _episode(self, prompt: list[int], cost: float, tokens: Tokens) -> Episode:
        reply = {"role": "assistant", "content": self._labels[tokens]}
        written = [True] * len(tokens)
        return Episode([reply], prompt, list(tokens), written, len(tokens), -cost, confidence=math.exp(-cost))

    def _logits(self, sequences: list[list[int]]) -> list[torch.Tensor]:
        """After each sequence, those of the labels' tokens. Sequences of about the same length go together."""
        model = self._model
        found: dict[int, torch.Tensor] = {}
        columns = torch.tensor(list(self._columns), device=model.device)
        waiting = sorted(range(len(sequences)), key=lambda number: -len(sequences[number]))
        while waiting:
            width = len(sequences[waiting[0]])
            rows = max(1, POSITIONS_AT_ONCE[model.device.type] // width)
            some, waiting = waiting[:rows], waiting[rows:]
            padded = [sequences[number] + [0] * (width - len(sequences[number])) for number in some]
            inputs = torch.tensor(padded, device=model.device)
            ends = torch.tensor([len(sequences[number]) - 1 for number in some], device=model.device)
            positions = torch.arange(width, device=model.device).expand_as(inputs)
            with torch.no_grad(), devices.autocast(model.device, self._loaded.precision):
                states = model(inputs, DocumentBounds(positions))[torch.arange(len(some), device=model.device), ends]
                found |= dict(zip(some, model.lm_head(states)[:, columns].float().cpu(), strict=True))
        return [found[number] for number in range(len(sequences))]


def chooser_for(loaded: LoadedModel, settings: ReplySettings) -> Chooser | None:
    """For the labels of --choices, or else the model's own. None if it is to write freely."""
    notes = loaded.saved.trained
    labels = [] if settings.no_choices or settings.tools else notes.get(LABELS, [])
    if settings.choices:
        try:
            lines = settings.choices.read_text(encoding=settings.encoding or "utf-8-sig").splitlines()
        except UnicodeError:
            raise InputError(f"--choices {settings.choices}: {NOT_UNICODE}") from None
        if len(labels := list(dict.fromkeys(filter(None, map(str.strip, lines))))) < 2:
            raise InputError(f"--choices {settings.choices} needs two or more lines, with one label on each")
    if labels and settings.asks_for_sampling:
        raise InputError("the likeliest label is always chosen, so leave the sampling flags out, or pass --no-choices")
    return Chooser(loaded, labels, notes.get(LOWERS_SHOUTING, False)) if labels else None
