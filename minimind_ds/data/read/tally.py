"""The account of a corpus: every record, turn, field and file that is not trained on, and what looks wrong."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from minimind_ds.data.read.documents import Conversation, Document, texts_of
from minimind_ds.data.read.records import Reading, advice_for


class Meaning(NamedTuple):
    """What a count says, after "N records" or "N turns"."""

    words: str
    warns: bool = True
    dropped: bool = True


RECORD_COUNTERS = {
    "empty": Meaning("are empty or have no reply, and were dropped"),
    "bad": Meaning("cannot be read, and were skipped"),
    "labelled_bad": Meaning("have a reply that is labelled as bad, and were dropped"),
    "all_marked": Meaning("have only replies that are marked as not to be trained on, and were dropped"),
    "one_sided": Meaning("are pairs in which a side has no reply of its own, and were dropped"),
    "same_sides": Meaning("are pairs whose two sides are the same, and were dropped"),
    "prompt": Meaning("are prompts with no reply, and were dropped"),
    "template": Meaning("have no reply that the chat template writes whole, and were dropped"),
    "marked": Meaning(
        "held document markers, taken as boundaries (--no-split-markers keeps them as text)", dropped=False
    ),
    "garbled": Meaning("look garbled by a wrong encoding, and were kept", dropped=False),
    "cut_off": Meaning("are replies that `generate` cut off, and were dropped", warns=False),
    "other_prompts": Meaning("are pairs whose sides answer different prompts, and were kept", dropped=False),
    "scored_backwards": Meaning("are pairs whose rejected side has the higher score, and were kept", dropped=False),
    "formatted": Meaning(
        "hold a chat template's markers, so the template would be applied twice; give their turns as messages",
        dropped=False,
    ),
}
TURN_COUNTERS = {
    "marked": Meaning("are marked as not to be trained on, and are only context", warns=False),
    "in the prompt": Meaning("are replies inside a prompt, and are only context", warns=False),
    "after the last reply": Meaning("come after the last reply, so nothing is learnt from them", warns=False),
    "empty exchange": Meaning("are exchanges with nothing on either side, dropped", warns=False),
    "empty reply": Meaning("are empty replies, and are not trained on"),
    "lost tool call": Meaning("are tool calls that the chat template does not write, and are not trained on"),
    "lost reasoning": Meaning("have reasoning that the chat template does not write"),
    "lost content": Meaning("have content that the chat template does not write"),
    "lost tools": Meaning("offer tools that the chat template does not write"),
}
# Lost bytes, and UTF-8 that was once read as GBK or as Latin-1.
GARBLED = re.compile(
    "\ufffd{2}|锟斤拷|烫烫烫|鐨[勬勫勭勪]|锛[屾屼屽岃]|銆[傘傛傚]|浣犲|鎴戜|â€[™œ“”]|(?:[ä-é][\x80-\xbf€-™Œ-ž]{2}){2}|Ã[©¨¤¶¼]|\0"
)
FORMATTED = re.compile(
    r"\s*(<s>|<bos>|<\|begin_of_text\|>)?\s*(\[INST\]|<start_of_turn>|<\|(im_start|start_header_id|system|user)\|>)"
)
JUDGING_FIELD = re.compile(
    r"(.*[._])?(labels?|scores?|ratings?|rewards?|rank|weight|loss|masked|mask|quality|correct|correctness|helpful"
    r"|helpfulness|good|bad|accepted|verified|preferred|preference|chosen|rejected|winner)(_.*)?"
)
MEDIA_FIELD = re.compile(r"(.*\.)?(image|video|audio)s?(_url|_path)?")
UNFILLED = re.compile(r"\{\{\s*\w+\s*\}\}")
MUCH_TEXT_SHARE = 0.2  # of what is trained on
UNFILLED_SHARE = 0.1  # of the records
MAX_FIELDS, MAX_REMEMBERED_REPLIES, MAX_NAMED = 200, 10_000, 10


def is_garbled(texts: Sequence[str]) -> bool:
    """Whether any was once decoded with the wrong encoding."""
    return any("\0" in text if text.isascii() else GARBLED.search(text) for text in texts)


def _characters(value: Any) -> int:
    """How much text a value holds. Ids, URLs and dates, which are ASCII without a space, count as none."""
    if isinstance(value, str):
        return len(value) if " " in value or not value.isascii() else 0
    if isinstance(value, dict | list):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return 0


class Tally:
    """Counts, each with the first place where it happened."""

    def __init__(self) -> None:
        self.styles: Counter[str] = Counter()
        self.counts: Counter[str] = Counter()  # by the keys of RECORD_COUNTERS
        self.turns: Counter[str] = Counter()  # by the keys of TURN_COUNTERS
        self.files: dict[str, list[str]] = {}  # those passed over, by the reason
        self.warnings: list[str] = []  # whatever else a reader has noticed
        self._first: dict[Meaning, str] = {}
        self._field_records: Counter[str] = Counter()
        self._field_characters: Counter[str] = Counter()
        self._trained_characters = 0
        self._last_replies: Counter[str] = Counter()
        self._unfilled: Counter[str] = Counter()

    def count(self, name: str, place: str) -> None:
        """A record."""
        self.counts[name] += 1
        self._first.setdefault(RECORD_COUNTERS[name], place)

    def count_turns(self, turns: Counter[str], place: str) -> None:
        """Turns, by the reason."""
        for name, count in (+turns).items():
            self.turns[name] += count
            self._first.setdefault(TURN_COUNTERS[name], place)

    def count_fields(self, unread: list[tuple[str, Any]]) -> None:
        """One record's unread fields."""
        names = set()
        for name, value in unread:
            if name not in self._field_records and len(self._field_records) >= MAX_FIELDS:
                name = "(others)"
            self._field_characters[name] += _characters(value)
            self._field_records[name] += name not in names
            names.add(name)

    def add(self, reading: Reading, place: str) -> None:
        """All that there is to count of a record."""
        self.count_fields(reading.unread)
        if reading.document is None:
            self.count(reading.dropped_as, place)
            return
        self.styles[reading.style] += 1
        if reading.turns_left_out:
            self.count_turns(reading.turns_left_out, place)
        for doubt in reading.doubts:
            self.count(doubt, place)
        self._inspect(reading.document, place)

    def _inspect(self, document: Document, place: str) -> None:
        texts = texts_of(document)
        self._trained_characters += sum(map(len, texts))
        if is_garbled(texts):
            self.count("garbled", place)
        if not isinstance(document, str) and any(map(FORMATTED.match, texts)):
            self.count("formatted", place)
        if isinstance(document, Conversation):
            reply = texts[document.replies[-1]]
            if 0 < len(reply) < 200 and (
                reply in self._last_replies or len(self._last_replies) < MAX_REMEMBERED_REPLIES
            ):
                self._last_replies[reply] += 1
            if (found := UNFILLED.search(reply)) and (found[0] in self._unfilled or len(self._unfilled) < MAX_FIELDS):
                self._unfilled[found[0]] += 1

    def not_trained(self) -> dict[str, Any]:
        """The whole account, for --json and the store."""
        return {
            "records": {name: count for name, count in self.counts.items() if RECORD_COUNTERS[name].dropped},
            "turns": dict(self.turns),
            "fields": {
                name: {"records": records, "characters": self._field_characters[name]}
                for name, records in self._field_records.items()
            },
            "files": {why: {"count": len(names), "first": names[:MAX_NAMED]} for why, names in self.files.items()},
        }

    def notes(self) -> list[str]:
        """The warnings."""
        lines = [*self._counted(warns=True), *self.warnings]
        lines += filter(None, map(self._field_warning, self._field_records))
        records = sum(self.styles.values())
        for _, count in self._last_replies.most_common(1):
            if count > max(1, records / 2):
                lines.append(
                    f"{count:,} of {records:,} conversations end in the same reply. If that is a "
                    "placeholder, as in prompts for reinforcement learning, do not fine-tune on them."
                )
        for mark, count in self._unfilled.most_common(1):
            if count >= UNFILLED_SHARE * records:
                lines.append(f"{count:,} replies hold {mark}, which would be learnt as it stands. Fill it in first.")
        return lines

    def remarks(self) -> list[str]:
        """The rest of the account: what is left out, and probably meant to be."""
        lines = self._counted(warns=False)
        if quiet := [name for name in self._field_records if not self._field_warning(name)]:
            listing = ", ".join(f"{name!r} ({self._field_records[name]:,})" for name in quiet)
            use = "only reward functions see" if "prompts" in self.styles else "are not trained on"
            lines.append(f"fields that {use}, with their numbers of records: {listing}")
        lines += [f"{len(names):,} files {why}: {name_some(names)}" for why, names in self.files.items()]
        return lines

    def _counted(self, warns: bool) -> list[str]:
        lines = []
        for unit, meanings, counts in (("records", RECORD_COUNTERS, self.counts), ("turns", TURN_COUNTERS, self.turns)):
            for name, meaning in meanings.items():
                if counts[name] and meaning.warns == warns:
                    lines.append(f"{counts[name]:,} {unit} {meaning.words}; first: {self._first[meaning]}")
        return lines

    def _field_warning(self, name: str) -> str | None:
        opening = f"the field {name!r}, in {self._field_records[name]:,} records, is not read"
        text_fields = [style.split("'")[1] for style in self.styles if style.startswith("text in '")]
        is_text = any("text" in style.partition("'")[0] for style in self.styles)
        if MEDIA_FIELD.fullmatch(name):
            return f"{opening}: only text is trained on, so the model would learn to speak of what it cannot see"
        if JUDGING_FIELD.fullmatch(name) and not is_text and "prompts" not in self.styles:
            return f"{opening}, though it may say which replies are good. If it does, filter the file first."
        characters = self._field_characters[name]
        if characters and characters >= MUCH_TEXT_SHARE * self._trained_characters:
            advice = advice_for([*text_fields[:1], name]) if text_fields else "A template flag can name it"
            if "prompts" in self.styles:
                advice = "Only rewards get it. If it is part of the question, name it in --prompt-template"
            return f"{opening}, though it holds {characters:,} characters. {advice}."
        return None


def name_some(names: list[str]) -> str:
    """The first few."""
    return ", ".join(names[:MAX_NAMED]) + (", ..." if len(names) > MAX_NAMED else "")
