"""Constrained decoding: reply with the likeliest of some given labels, and say how sure the model is.

The labels' tokens form a tree. Where it forks, the model's chances are shared among the branches alone, so the labels'
chances add up to 1. A best-first search then finds the likeliest label, and mostly needs only a few forks.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch

from minimind_ds.config.precision import Precision
from minimind_ds.config.replies import ReplySettings
from minimind_ds.data.read.documents import Conversation
from minimind_ds.data.read.formats import NOT_UNICODE, BadRecord
from minimind_ds.data.sample.labels import Tokens
from minimind_ds.errors import InputError
from minimind_ds.generation.calibration import Calibration
from minimind_ds.generation.episode import Episode, Request
from minimind_ds.generation.loaded_model import LoadedModel
from minimind_ds.model.attention import DocumentBounds
from minimind_ds.model.folder import CALIBRATION, LABELS
from minimind_ds.model.transformer import Transformer
from minimind_ds.runtime import device as devices

POSITIONS_AT_ONCE = {"cpu": 2048, "cuda": 32768}
Frontier = list[tuple[float, Tokens]]  # a heap of the branches not yet followed, each after minus its log-probability


class LabelSearch:
    """Finds the likeliest label after each prompt. A label ends in the token that closes a reply."""

    def __init__(self, model: Transformer, precision: Precision, labels: Collection[Tokens]) -> None:
        self._model, self._precision = model.for_decoding(devices.DTYPES[precision]), precision
        # By the tokens so far, those that may follow.
        self._following: dict[Tokens, dict[int, None]] = {}
        for tokens in labels:
            for place, token in enumerate(tokens):
                self._following.setdefault(tokens[:place], {})[token] = None
        self._columns = {token: column for column, token in enumerate({one for label in labels for one in label})}

    def _to_next_fork(self, tokens: Tokens) -> Tokens:
        while len(following := self._following.get(tokens, ())) == 1:
            tokens = (*tokens, *following)
        return tokens

    def best(self, prompts: Mapping[int, list[int]]) -> Iterator[tuple[int, Tokens, float]]:
        """Yields each prompt's key as its search ends, with the label and its log-probability among all labels."""
        frontiers: dict[int, Frontier] = {place: [(0.0, self._to_next_fork(()))] for place in prompts}
        while frontiers:
            best = {place: heapq.heappop(frontier) for place, frontier in frontiers.items()}
            forks = [place for place in best if best[place][1] in self._following]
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
                yield place, best[place][1], -best[place][0]

    def _logits(self, sequences: list[list[int]]) -> list[torch.Tensor]:
        """Returns the logits of the labels' tokens after each sequence.

        Sequences of about the same length go together.
        """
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
            with torch.no_grad(), devices.autocast(model.device, self._precision):
                states = model(inputs, DocumentBounds(positions))[torch.arange(len(some), device=model.device), ends]
                found |= dict(zip(some, model.lm_head(states)[:, columns].float().cpu(), strict=True))
        return [found[number] for number in range(len(sequences))]


class ConstrainedDecoder:
    """It stands in for a model that writes freely."""

    def __init__(self, loaded: LoadedModel, labels: Sequence[str], calibration: Calibration | None = None) -> None:
        self._loaded, self._calibration = loaded, calibration
        self._labels = {self._tokens_of(label): label for label in labels}
        self._search = LabelSearch(loaded.model, loaded.precision, self._labels)

    def _tokens_of(self, label: str) -> Tokens:
        chat = self._loaded.chat
        exchange = Conversation([{"role": "user", "content": "?"}, {"role": "assistant", "content": label}])
        [(tokens, is_reply)] = chat.encode([chat.render(exchange)])
        return tuple(tokens[is_reply].tolist())

    def _prompt(self, conversation: Conversation) -> list[int]:
        tokens = self._loaded.chat.prompt_ids(conversation.messages, conversation.tools)
        if len(tokens) + max(map(len, self._labels)) > (most := self._loaded.model.shape.max_positions):
            raise BadRecord(f"its {len(tokens):,} tokens and a label are over the model's {most:,} positions")
        return tokens

    def episodes(self, requests: Sequence[Request]) -> Iterator[tuple[int, Episode]]:
        """Yields each as it ends, with the place of its request."""
        prompts: dict[int, list[int]] = {}
        for place, request in enumerate(requests):
            try:
                prompts[place] = self._prompt(request.conversation)
            except BadRecord as problem:
                yield place, Episode(failure=str(problem))
        for place, tokens, log_probability in self._search.best(prompts):
            reply, score = {"role": "assistant", "content": self._labels[tokens]}, math.exp(log_probability)
            episode = Episode([reply], prompts[place], list(tokens), [True] * len(tokens), len(tokens), log_probability)
            episode.certainty = (
                {"confidence": self._calibration.confidence(score)} if self._calibration else {"raw_score": score}
            )
            yield place, episode


def constrained_decoder_for(loaded: LoadedModel, settings: ReplySettings) -> ConstrainedDecoder | None:
    """Returns a decoder for the labels of --choices, or else for the model's own, or None if it is to write freely."""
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
    calibration = Calibration(**notes[CALIBRATION]) if CALIBRATION in notes and not settings.choices else None
    return ConstrainedDecoder(loaded, labels, calibration) if labels else None
