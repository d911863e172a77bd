"""All that cleaning needs to know of a document. This is the work that is shared among the cores."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from rensa import RMinHash

from minimind_ds.data.clean import rules
from minimind_ds.data.clean.overlap import TestSets
from minimind_ds.data.clean.rules import line_hashes
from minimind_ds.data.clean.words import Hashes, folded, hashed, runs_of, words_of
from minimind_ds.data.read.documents import Conversation, Document, Message, Pair
from minimind_ds.data.read.flaws import is_garbled
from minimind_ds.data.read.records import FOR_REWARDS

SHINGLE_WORDS = 3
MIN_TEXT_WORDS, MIN_REPLY_WORDS = 6, 20
VERDICT = re.compile("yes|no|not|true|false|[b-h是否不对错]")
BANDS, BAND_WIDTH = 32, 4  # a signature has 128 values of 16 bits, so that a band is one 64-bit number
# Which of a document's parts each value of a band is made from. So two documents share a band only if all parts do.
PART_OF_LANE = {1: [0, 0, 0, 0], 2: [0, 1, 0, 1], 3: [0, 1, 2, 0]}


class Parts(NamedTuple):
    """A text is one part. A conversation has its questions and its replies, and a pair has two kinds of reply."""

    texts: list[str]
    setting: str = ""  # the system prompt and the tools. Copies have the same, but that alone makes no copy
    replies: Sequence[str] = ()  # each one that is learnt, if there are several


def _said(messages: Sequence[Message], by_model: bool) -> str:
    turns = [one for one in messages if one["role"] != "system" and (one["role"] == "assistant") == by_model]
    calls = [json.dumps(call["function"], ensure_ascii=False) for one in turns for call in one.get("tool_calls", [])]
    return "\n".join([*(f"{one.get('reasoning_content', '')} {one['content']}" for one in turns), *calls])


def parts_of(document: Document) -> Parts:
    """Two documents are copies only if they are alike in every part."""
    if isinstance(document, str):
        return Parts([document])
    if isinstance(document, Conversation):
        first, replies = document, [_said(document.messages, by_model=True)]
    elif isinstance(document, Pair):
        first, replies = (
            document.chosen,
            [_said(side.messages, by_model=True) for side in (document.chosen, document.rejected)],
        )
    else:  # a prompt, whose answer stands for its reply
        answers = [str(value) for name, value in document.columns.items() if name.strip().lower() in FOR_REWARDS]
        first, replies = document.conversation, [" ".join(answers)]
    setting = [word for one in first.messages if one["role"] == "system" for word in one["content"].split()]
    return Parts(
        [_said(first.messages, by_model=False), *replies],
        folded(f"{' '.join(setting)} {json.dumps(first.tools or '', ensure_ascii=False)}"),
        [_said([first.messages[place]], by_model=True) for place in first.replies] if len(first.replies) > 1 else (),
    )


@dataclass
class Features:
    """These describe some documents, in their order."""

    exact: Hashes
    bands: Hashes  # [documents, BANDS]
    parts: NDArray[np.uint8]  # how many each has
    broken_rules: list[str | None]
    test_items: list[list[int]]
    lines: list[Hashes]  # those that could be boilerplate


@dataclass(frozen=True)
class Examiner:
    """Every process gets one."""

    test_sets: TestSets | None
    uses_rules: bool

    def features(self, documents: Sequence[Parts]) -> Features:
        exact, shingles, broken_rules, searched = [], [], [], []
        for texts, setting, replies in documents:
            plain = list(map(folded, texts))
            words = list(map(words_of, plain))
            hashes = list(map(hashed, words))
            # White space counts only where it parts two words, which the words' hashes show.
            exact.append(_digest([setting, *("".join(text.split()) for text in plain)], *hashes))
            # However alike two long conversations are, one may have a turn that exists nowhere else.
            salt = exact[-1] if replies or _has_no_near_copies(words) else _digest([setting, *_deciding_words(words)])
            shingles += [_shingles(own) ^ np.frombuffer(salt, np.uint64) for own in hashes]
            broken_rules.append(_broken_rule(texts, words, hashes, replies) if self.uses_rules else None)
            searched.append([*hashes, hashed(words_of(setting))] if self.test_sets else [])
        by_text = iter(self.test_sets.items_in([one for own in searched for one in own]) if self.test_sets else [])
        parts = np.array([len(one.texts) for one in documents], np.uint8)
        return Features(
            exact=np.frombuffer(b"".join(exact), np.uint64),
            bands=_bands(shingles, parts),
            parts=parts,
            broken_rules=broken_rules,
            test_items=[[item for _ in own for item in next(by_text)] for own in searched],
            lines=[line_hashes(one.texts[0] if len(one.texts) == 1 else "") for one in documents],
        )


def _digest(texts: list[str], *hashes: Hashes) -> bytes:
    content = "\0".join(texts).encode(errors="surrogatepass") + b"".join(map(np.ndarray.tobytes, hashes))
    return hashlib.blake2b(content, digest_size=8).digest()


def _has_no_near_copies(words: list[list[str]]) -> bool:
    """In a text of a few words even a sign decides what it says.

    And a short reply, such as a label, cannot show that two questions which share a long instruction ask the same.
    """
    return len(words[0]) < MIN_TEXT_WORDS if len(words) == 1 else len(words[1]) < MIN_REPLY_WORDS


def _deciding_words(words: list[list[str]]) -> list[str]:
    """Two exchanges differ if their numbers do, or the verdicts that their replies end on, however alike the rest."""
    if len(words) == 1:
        return []
    numbers = [word for part in words for word in part if word.isdigit()]
    return numbers + [word for reply in words[1:] for word in reply[-3:] if VERDICT.fullmatch(word)]


def _shingles(words: Hashes) -> Hashes:
    return runs_of(words, min(SHINGLE_WORDS, len(words))) if len(words) else np.zeros(1, np.uint64)


def _bands(shingles: list[Hashes], parts: NDArray[np.uint8]) -> Hashes:
    """MinHash (Broder, 1997): two signatures agree in about the share that their sets have in common."""
    offsets = np.cumsum([0, *map(len, shingles)], dtype=np.uint64)
    digests = RMinHash.digest_matrix_from_flat_token_hashes(np.concatenate(shingles), offsets, BANDS * BAND_WIDTH, 0)
    by_part = np.array(digests.to_rows(), np.uint32).astype(np.uint16).reshape(-1, BANDS, BAND_WIDTH)
    rows = (parts.cumsum(dtype=np.int64) - parts)[:, None] + np.array([PART_OF_LANE[count] for count in parts.tolist()])
    lanes = by_part[rows, :, np.arange(BAND_WIDTH)]  # [documents, BAND_WIDTH, BANDS]
    return np.ascontiguousarray(lanes.transpose(0, 2, 1)).view(np.uint64)[:, :, 0]


def _broken_rule(texts: list[str], words: list[list[str]], hashes: list[Hashes], replies: Sequence[str]) -> str | None:
    """Only the reply that is learnt must not repeat itself. A rejected one may be as bad as it likes."""
    learnt = min(1, len(texts) - 1)
    if any(map(is_garbled, texts[: learnt + 1])):
        return rules.MOJIBAKE
    if len(texts) == 1 and rules.has_hardly_any_text(texts[0], words[0]):
        return rules.NO_TEXT
    judged = [(texts[learnt], words[learnt], hashes[learnt])]
    if replies:  # they may well be alike, as when each confirms an order
        judged = [(reply, own := words_of(folded(reply)), hashed(own)) for reply in replies]
    return rules.REPETITION if any(rules.is_repetitive(*one) for one in judged) else None
