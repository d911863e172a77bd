"""Add tokens to a BPE tokenizer: first the data's common characters, and then its common runs of letters.

The old tokens keep their ids, and the new merges come after the old ones. So a new token always stands for what was
several old ones. They are ordinary entries of the BPE, which transformers and llama.cpp read alike.
"""

from __future__ import annotations

import copy
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise

import tokenizers
from tokenizers import models, pre_tokenizers, trainers

from minimind_ds.data.read.documents import Document
from minimind_ds.data.tokenize.tokenizer import Tokenizer
from minimind_ds.data.tokenize.tokenizer_training import sample
from minimind_ds.errors import InputError

SAMPLE_CHARACTERS = 3_000_000
RARE_SHARE = 0.005  # of the text: its rarest characters stay bytes, since runs of letters then save more
FIRST_STAND_IN = 0x10000  # the trainer joins characters, so each token is shown to it as one from here on
BYTE_ALPHABET = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


class _Extension:
    """A BPE's vocabulary and merges, while they grow."""

    def __init__(self, old: Tokenizer, count: int) -> None:
        self.old, self.room = old, count
        self.vocabulary = dict(old.vocabulary)
        self.merges: list[tuple[str, str]] = []  # the new ones

    def add(self, token: str) -> None:
        if token not in self.vocabulary:
            self.vocabulary[token] = self.old.size + len(self.vocabulary) - len(self.old.vocabulary)
            self.room -= 1

    def merge(self, left: str, right: str) -> None:
        self.merges.append((left, right))
        self.add(left + right)

    def add_character(self, character: str) -> None:
        """SentencePiece's kind needs only an entry. The byte-level kind needs merges that join its bytes."""
        if not self.old.is_byte_level:
            self.add(character)
            return
        spelt = BYTE_ALPHABET.pre_tokenize_str(character)[0][0]
        pieces = [token.value for token in self.old.with_specials.model.tokenize(spelt)]
        while len(pieces) > 1 and self.room:
            pairs = list(pairwise(pieces))
            if not (known := [pair for pair in pairs if pair in self.merges]):
                self.merge(*pairs[0])
            place = pairs.index(min(known, key=self.merges.index, default=pairs[0]))
            pieces[place : place + 2] = ["".join(pairs[place])]

    def tokenizer(self) -> Tokenizer:
        spec = copy.deepcopy(self.old.spec)
        old = [merge.split(" ") if isinstance(merge, str) else merge for merge in spec["model"]["merges"]]
        merges = [(left, right) for left, right in old] + self.merges
        spec["model"]["vocab"] = dict(sorted(self.vocabulary.items(), key=lambda entry: entry[1]))
        spec["model"]["merges"] = merges if self.old.is_byte_level else self._in_every_way(merges)
        return replace(self.old, definition=json.dumps(spec, ensure_ascii=False), sentencepiece=None)

    def _in_every_way(self, merges: list[tuple[str, str]]) -> list[tuple[str, str]]:
        """llama.cpp joins any two neighbours that make a token, so all those pairs must be listed, at its rank."""
        ways: dict[str, dict[tuple[str, str], None]] = {}
        for pair in merges:
            ways.setdefault("".join(pair), {})[pair] = None
        for token, pairs in ways.items():
            cuts = ((token[:cut], token[cut:]) for cut in range(len(token) - 1, 0, -1))
            for pair in (pair for pair in cuts if all(side in self.vocabulary for side in pair)):
                if not all(part in self.old.vocabulary for part in (*pair, token)):
                    pairs[pair] = None
        return [pair for pairs in ways.values() for pair in pairs]


def with_new_tokens(old: Tokenizer, documents: Iterable[Document], count: int) -> Tokenizer:
    """Returns the tokenizer with `count` more tokens, or with fewer if the data has no use for so many."""
    model = old.spec["model"]
    if model.get("type", "BPE") != "BPE" or not (old.is_byte_level or model.get("byte_fallback")):
        raise InputError("--add-tokens needs a BPE tokenizer that can spell any text in bytes, and this one is not")
    passages, extension = sample(documents, SAMPLE_CHARACTERS), _Extension(old, count)
    for character in _common_characters(passages):
        if extension.room and not character.isascii() and any(map(old.is_part_of_a_character, old.encode(character))):
            extension.add_character(character)
    if extension.room:
        for left, right in _common_pairs(extension.tokenizer(), passages, extension.room):
            extension.merge(left, right)
    return extension.tokenizer()


def _common_characters(passages: list[str]) -> Iterator[str]:
    counts = Counter("".join(passages))
    left = total = counts.total()
    for character, count in counts.most_common():
        if count < 2 or left <= RARE_SHARE * total:
            return
        left -= count
        if character != "▁":  # llama.cpp takes it for a space
            yield character


def _common_pairs(tokenizer: Tokenizer, passages: list[str], count: int) -> list[tuple[str, str]]:
    """Goes on with BPE's training, within words and on letters alone. Digits, marks and line ends stay as they are."""
    engine, added = tokenizer.with_specials, {token["id"] for token in tokenizer.spec["added_tokens"]}
    encodings = engine.encode_batch(passages, add_special_tokens=False)
    texts = {index: tokenizer.decode([index]) for index in set().union(*(one.ids for one in encodings)) - added}
    letters = {index for index, text in texts.items() if text.removeprefix(" ").isalpha()}
    openers = {index for index in letters if engine.id_to_token(index).startswith((" ", "▁", "Ġ"))}

    def stand_ins(encoding: tokenizers.Encoding) -> Iterator[str]:
        for index, (before, word) in zip(encoding.ids, pairwise([None, *encoding.word_ids]), strict=True):
            if word != before or index in openers:
                yield " "
            yield chr(FIRST_STAND_IN + index) if index in letters else " "

    learner = tokenizers.Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    trainer = trainers.BpeTrainer(vocab_size=len(letters) + count, min_frequency=2, show_progress=False)
    learner.train_from_iterator(("".join(stand_ins(encoding)) for encoding in encodings), trainer)

    def spelt(side: str) -> str:
        return "".join(engine.id_to_token(ord(stand_in) - FIRST_STAND_IN) for stand_in in side)

    return [(spelt(left), spelt(right)) for left, right in json.loads(learner.to_str())["model"]["merges"][:count]]


def spellings(old: Tokenizer, new: Tokenizer) -> list[list[int]]:
    """Returns the old tokens that spelt each new one, in the order of the new ids."""
    texts = map(new.with_specials.id_to_token, range(old.size, new.size))
    return [[token.id for token in old.with_specials.model.tokenize(text)] for text in texts]
