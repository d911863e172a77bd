"""The account of a corpus: every record, turn, field and file that is not trained on, and what must stop a command."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from minimind_ds.config.units import agreeing, counted
from minimind_ds.data.read.documents import Conversation, PromptRecord, texts_of
from minimind_ds.data.read.records import Reading, advice_for
from minimind_ds.data.read.unread import JUDGING_FIELD, UnreadFields
from minimind_ds.errors import MAX_NAMED, name_some

AND_DROPPED = ", and [was|were] dropped"


class Meaning(NamedTuple):
    """What a count says, after "N records" or "N turns"."""

    words: str
    warns: bool = True
    dropped: bool = True
    cure: str = ""  # if many such records are a reason to stop


def _kept(words: str) -> Meaning:
    return Meaning(words, warns=False, dropped=False)


def _dropped(words: str, warns: bool = True, cure: str = "") -> Meaning:
    return Meaning(words + AND_DROPPED, warns, cure=cure)


RECORD_COUNTERS = {
    "empty": _dropped("[is|are] empty or [has|have] no reply"),
    "bad": Meaning("cannot be read, and [was|were] skipped"),
    "labelled_bad": _dropped("[has|have] a reply that is labelled as bad"),
    "all_marked": _dropped("[has|have] only replies that are marked as not to be trained on"),
    "one_sided": _dropped("[is a pair|are pairs] in which a side has no reply of its own"),
    "same_sides": _dropped("[is a pair|are pairs] whose two sides are the same"),
    "other_prompts": _dropped("[is a pair|are pairs] whose sides answer different prompts"),
    "scored_backwards": _dropped("[is a pair|are pairs] whose rejected side has the higher score"),
    "prompt": _dropped("[is a prompt|are prompts] with no reply"),
    "template": _dropped("[has|have] no reply that the chat template writes whole"),
    "cut_off": _dropped("[is a reply|are replies] that `generate` cut off", warns=False),
    "garbled": _dropped("[looks|look] garbled by a wrong encoding", cure="Get the text again from its source"),
    "formatted": _dropped("[holds|hold] a chat template's markers already", cure="Give their turns as messages"),
    "placeholder": _dropped(
        "[has|have] a placeholder such as {{name}} in [its|their] reply", cure="Fill the placeholders in"
    ),
    "marked": Meaning(
        "held document markers, taken as boundaries (--no-split-markers keeps them as text)", dropped=False
    ),
    "spelt_marker": Meaning(
        "[has|have] <|endoftext|> within [its|their] text, where it is only letters", dropped=False
    ),
    "blemished": _kept("[has|have] a few garbled characters, and [was|were] kept"),
    "title": _kept("[stands|stand] above a table's header, and [was|were] taken for its title"),
    "separated": _kept("[ends|end] at the file's own separators (--no-split-markers keeps those as text)"),
    "file": _kept("[is a whole file|are whole files] (--text-split paragraph or line cuts them)"),
    "paragraph": _kept("[is a paragraph|are paragraphs] of several lines (--text-split line takes each line alone)"),
    "options": _kept("[has|have] options, which follow their question"),
    "class": _kept("[has|have] a `label` that is a class, and no verdict on the reply"),
    "tool_turns": _kept("[has|have] tool calls or results that were put into the chat template's form"),
    "unscored": _kept("[has|have] an empty `gt`, so --reward answer does not score [it|them]"),
}
TURN_COUNTERS = {
    "marked": Meaning("[is|are] marked as not to be trained on, and [is|are] only context", warns=False),
    "in the prompt": Meaning("[is a reply|are replies] inside a prompt, and [is|are] only context", warns=False),
    "after the last reply": Meaning(
        "[comes|come] after the last reply, so nothing is learnt from [it|them]", warns=False
    ),
    "empty exchange": Meaning("[is an exchange|are exchanges] with nothing on either side, dropped", warns=False),
    "empty reply": Meaning("[is an empty reply, and is|are empty replies, and are] not trained on"),
    "earlier reasoning": Meaning("[has|have] reasoning that the chat template writes only for the last question"),
    "lost tool call": Meaning(
        "[is a tool call|are tool calls] that the chat template does not write, and [is|are] not trained on"
    ),
    "lost reasoning": Meaning("[has|have] reasoning that the chat template does not write"),
    "lost content": Meaning("[has|have] content that the chat template does not write"),
    "lost tools": Meaning("[offers|offer] tools that the chat template does not write"),
}
# The reasons for passing files over are stored as they are, in the plural.
SINGULAR_VERBS = {
    "are": "is",
    "were": "was",
    "have": "has",
    "belong": "belongs",
    "say": "says",
    "describe": "describes",
}
MANY_SHARE, FEW_RECORDS = 0.1, 2  # flawed records are many if they are over both
MIN_SAME_REPLIES = 20
FILLER = re.compile(r"\W+|n/?a|none|null|nan|x+|无|空|略", re.IGNORECASE)  # among other replies, these may be labels


class Tally:
    """Counts, each with the first place where it happened."""

    def __init__(self, rewards_read_fields: bool = False) -> None:
        self.styles: Counter[str] = Counter()
        self.counts: Counter[str] = Counter()  # by the keys of RECORD_COUNTERS
        self.turns: Counter[str] = Counter()  # by the keys of TURN_COUNTERS
        self.fields = UnreadFields()
        self.files: dict[str, list[str]] = {}  # those passed over, by the reason
        self.other_warnings: list[str] = []  # whatever else a reader has noticed
        self.taken: list[str] = []  # which split or revision is read
        self._rewards_read_fields = rewards_read_fields
        self._text_field: str | None = None
        self._has_texts = self._has_prompts = False
        self._first: dict[Meaning, str] = {}
        self._replies: Counter[str] = Counter()  # only until two differ

    def count(self, name: str, place: str) -> None:
        self.counts[name] += 1
        self._first.setdefault(RECORD_COUNTERS[name], place)

    def count_turns(self, turns: Counter[str], place: str) -> None:
        """Turns, by the reason."""
        for name, count in (+turns).items():
            self.turns[name] += count
            self._first.setdefault(TURN_COUNTERS[name], place)

    def add(self, reading: Reading, place: str) -> None:
        """All that there is to count of a record."""
        document = reading.document
        if document is None:
            self.fields.add(reading.unread)
            self.count(reading.dropped_as, place)
            return
        self.styles[reading.style] += 1
        self._text_field = self._text_field or reading.text_field
        self._has_texts |= isinstance(document, str)
        self._has_prompts |= isinstance(document, PromptRecord)
        if reading.turns_left_out:
            self.count_turns(reading.turns_left_out, place)
        for change in reading.changes:
            self.count(change, place)
        texts, question = texts_of(document), None
        if isinstance(document, Conversation | PromptRecord):
            question = "\n".join(texts[:-1] if isinstance(document, Conversation) else texts)
        if isinstance(document, Conversation) and len(self._replies) < 2:
            self._replies[texts[document.replies[-1]]] += 1
        self.fields.add(reading.unread, texts, question)

    def faults(self, has_template: bool, is_early: bool) -> Iterator[str]:
        """Why the records so far are not fit to be used. With a template, the user has said which fields matter."""
        for name, meaning in RECORD_COUNTERS.items():
            count, records = self.counts[name], self.styles.total() + self.counts[name]
            if meaning.cure and count > max(FEW_RECORDS, MANY_SHARE * records):
                what = agreeing(count, meaning.words.removesuffix(AND_DROPPED))
                yield f"{count:,} of {records:,} records {what}; first: {self._first[meaning]}. {meaning.cure}"
        # A table may be sorted by its labels, so its first rows do not tell.
        if not is_early and FILLER.fullmatch(reply := self._only_reply()):
            yield f"all {self._replies.total():,} replies are the placeholder {reply!r}. These are prompts for --reward"
        for name in [] if has_template or self._rewards_read_fields else self.fields.records:
            if reason := self.fields.why_needed(name):
                yield f"the field {name!r} is not read, and {reason}. {self._advice_on(name)}"

    def _only_reply(self) -> str:
        """The result is empty unless many conversations all end in the same one."""
        return (
            next(iter(self._replies)) if len(self._replies) == 1 and self._replies.total() >= MIN_SAME_REPLIES else ""
        )

    def _advice_on(self, field: str) -> str:
        if self._text_field:
            return advice_for([self._text_field, field])
        flags = "--prompt-template" if self._has_prompts else "--prompt-template and --reply-template"
        return f"Say which fields to read with {flags}, naming it as {{{field}}} if it belongs there"

    def not_trained(self) -> dict[str, Any]:
        """The whole account, for --json and the store."""
        return {
            "records": {name: count for name, count in self.counts.items() if RECORD_COUNTERS[name].dropped},
            "turns": dict(self.turns),
            "fields": {
                name: {"records": records, "characters": self.fields.characters[name]}
                for name, records in self.fields.records.items()
            },
            "files": {why: {"count": len(names), "first": names[:MAX_NAMED]} for why, names in self.files.items()},
        }

    def warnings(self) -> list[str]:
        lines = [*self.counted(warns=True), *self.other_warnings]
        if self._only_reply():
            lines.append(
                f"all {self._replies.total():,} conversations end in the same reply, so a model learns only that"
            )
        return lines + [
            f"the field {name!r}, in {counted(count, 'records')}, is not read, though it may say which replies are "
            "good. If it does, filter the file first."
            for name, count in self.fields.records.items()
            if self._may_judge(name)
        ]

    def notes(self) -> list[str]:
        """The rest of the account: what is left out, and probably meant to be."""
        lines = self.counted(warns=False)
        if quiet := [name for name in self.fields.records if not self._may_judge(name)]:
            listing = ", ".join(f"{name!r} ({self.fields.records[name]:,})" for name in quiet)
            use = "only reward functions see" if self._has_prompts else "are not trained on"
            lines.append(f"fields that {use}, with their numbers of records: {listing}")
        lines += self.taken
        for why, names in self.files.items():
            words = [SINGULAR_VERBS.get(word, word) if len(names) == 1 else word for word in why.split()]
            lines.append(f"{counted(len(names), 'files')} {' '.join(words)}: {name_some(names)}")
        return lines

    def counted(self, warns: bool) -> list[str]:
        """The counts in words: those that are warnings, or the others."""
        lines = []
        for unit, meanings, counts in (("records", RECORD_COUNTERS, self.counts), ("turns", TURN_COUNTERS, self.turns)):
            for name, meaning in meanings.items():
                if counts[name] and meaning.warns == warns:
                    words = agreeing(counts[name], meaning.words)
                    lines.append(f"{counted(counts[name], unit)} {words}; first: {self._first[meaning]}")
        return lines

    def _may_judge(self, field: str) -> bool:
        has_replies = not self._has_texts and not self._has_prompts
        return has_replies and bool(JUDGING_FIELD.fullmatch(field)) and not (field == "label" and self.counts["class"])
