"""Decide --task, and which rows of a table of labels are held out."""

from __future__ import annotations

import re

import numpy as np

from minimind_ds.config.batch import ceil_div
from minimind_ds.config.field_template import field_names
from minimind_ds.config.settings import JobSettings
from minimind_ds.data.sample.examples import Ids
from minimind_ds.data.sample.labels import MAX_LABELS, LabelTable, label_table, prompt_and_reply
from minimind_ds.data.sample.validation import evenly_spaced
from minimind_ds.data.store.token_store import TokenStore
from minimind_ds.errors import InputError

ROW_LENGTHS = (256, 512)  # if every prompt fits. Short rows make small steps possible, and attention cheap
MAX_LABEL_CHARACTERS, MAX_LABEL_WORDS = 64, 6
MAX_ODD_SHARE = 0.05  # of the rows
MAX_NUMBERED_CLASSES = 11  # as many as a rating from 0 to 10 has
SAMPLED_ROWS = 500
WORD = re.compile(r"[\u4e00-\u9fff]{1,3}|[^\s\u4e00-\u9fff]+")
LIKE_A_SENTENCE = re.compile(r"[\n<{，]|\s.*[.!]$|...[。！]")
# Fewer rows for validation would tell only of luck, so a smaller table keeps all its rows for training.
MIN_HELD_OUT, MIN_ROWS_TO_HOLD_OUT = 100, 1000
MIN_ROWS_OF_A_CLASS, ENOUGH_OF_A_CLASS = 10, 10  # to spare any; to judge it by


def choose_labels(settings: JobSettings, stores: list[TokenStore]) -> tuple[LabelTable | None, list[str]]:
    """Returns the table if the task is labels, and the notes that say how to overrule a guess."""
    may_be_labels = settings.task != "chat" and len(stores) == 1
    table = label_table(stores[0]) if may_be_labels else None
    if settings.task == "labels" and table is None:
        raise InputError(
            f"--task labels needs one source of --data, in which each record has one reply, and 2 to {MAX_LABELS:,} "
            "different replies in all"
        )
    if table and settings.task != "labels" and (doubt := _why_no_labels(table, stores[0], settings)):
        recur = len(table.names) <= len(table.classes) / 2
        return None, [f"the replies recur, but {doubt}. If they are labels, pass --task labels"] if recur else []
    if table is None or not len(table.respelt):
        return table, []
    example = table.names[table.classes[table.respelt[0]]]
    return table, [
        f"{len(table.respelt):,} rows spell their label in another case, and count for one such as {example}"
    ]


def _is_a_name(reply: str) -> bool:
    is_short = len(reply) <= MAX_LABEL_CHARACTERS and len(WORD.findall(reply)) <= MAX_LABEL_WORDS
    return is_short and not LIKE_A_SENTENCE.search(reply)


def _why_no_labels(table: LabelTable, store: TokenStore, settings: JobSettings) -> str | None:
    counts, most_odd = table.counts, MAX_ODD_SHARE * len(table.classes)
    if len(field_names(settings.reply_template or "")) != 1:
        return "--reply-template does not name one column for them"
    if counts[[not _is_a_name(name) for name in table.names]].sum() > most_odd:
        return "they are sentences"
    # The share of rows whose reply occurs once is about the chance that a new row needs a new reply (Good and Turing).
    if np.count_nonzero(counts == 1) > max(1, most_odd):
        return "many occur only once"
    computed = copied = 0
    for example in (sample := evenly_spaced(min(store.examples, SAMPLED_ROWS), store.examples).tolist()):
        tokens, _ = prompt_and_reply(store, example) or ([], ())
        prompt = store.tokenizer.decode(tokens[table.opening : len(tokens) - table.closing])
        reply = table.names[table.classes[example]]
        computed += any(map(str.isdigit, prompt)) and not any(map(str.isalpha, reply))
        copied += len(reply) > 1 and reply.casefold() in prompt.casefold()
    if copied > 0.8 * len(sample) or (computed > 0.8 * len(sample) and len(counts) > MAX_NUMBERED_CLASSES):
        return "they seem to be worked out from the prompt, so a new prompt could need a new one"
    return None


def held_out_by_class(table: LabelTable, usual: int) -> tuple[Ids, Ids]:
    """Returns the rows that may be held out, class by class, and evenly spaced places among them.

    Each class gives its share of at least the `usual` number, and a rare one more, so that it can be judged.
    """
    counts, total = table.counts, max(MIN_HELD_OUT, usual)
    spared = np.flatnonzero(counts >= MIN_ROWS_OF_A_CLASS) if counts.sum() >= MIN_ROWS_TO_HOLD_OUT else counts[:0]
    places, start = [counts[:0]], 0
    for count in counts[spared].tolist():
        at_least = min(ENOUGH_OF_A_CLASS, count // 5, ceil_div(total, len(spared)))
        places.append(start + evenly_spaced(max(at_least, round(total * count / counts.sum())), count))
        start += count
    # The commonest classes come first, so those that can spare rows do.
    return np.argsort(table.classes, kind="stable")[:start], np.concatenate(places)
