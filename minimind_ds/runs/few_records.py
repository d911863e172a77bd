"""Tell when a fine-tune would make its model forget, and so gets replay unless a flag says otherwise."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from minimind_ds.data.clean.words import folded, words_of
from minimind_ds.data.sample.examples import Conversations
from minimind_ds.data.sample.validation import evenly_spaced
from minimind_ds.generation.loaded_model import may_chat
from minimind_ds.objectives.next_token import NextToken
from minimind_ds.objectives.replay import Replay
from minimind_ds.recipe.stages import Base
from minimind_ds.runs.data import Data
from minimind_ds.runs.inputs import StartingModel
from minimind_ds.runs.method import Method

FEW_RECORDS = 1000
REPLAY_WEIGHT = 1.5
COMPARED_RECORDS, VARIED_SHARE = 50, 0.85


def is_narrow(texts: list[str]) -> bool:
    """Whether they keep to one matter. Among texts on many matters, nearly each has a word that no other has."""
    words = [set(filter(str.isalpha, words_of(folded(text)))) for text in texts]
    counts = Counter(word for own in words for word in own)
    return sum(any(counts[word] == 1 for word in own) for own in words) < VARIED_SHARE * len(texts)


def with_replay_if_needed(method: Method, data: Data, start: StartingModel) -> Method:
    """For a new run that fine-tunes a published chat model, whose own data is not at hand to be mixed in.

    Records on many matters show themselves how far their lesson goes. It may be a style for all replies, which replay
    would work against.
    """
    base, records = start.base, data.sources[0].train
    if data.mixed_sources or type(method.objective) is not NextToken:
        return method
    if base is None or Base.from_notes(base.trained).pretraining or not may_chat(base, start.tokenizer):
        return method
    if type(records) is not Conversations or records.count > FEW_RECORDS:
        return method
    store, sample = records.store, records.ids(evenly_spaced(min(records.count, COMPARED_RECORDS), records.count))
    texts = [store.tokenizer.decode(store.tokens[store.span_of(number)].tolist()) for number in sample]
    return replace(method, objective=Replay(REPLAY_WEIGHT)) if is_narrow(texts) else method
