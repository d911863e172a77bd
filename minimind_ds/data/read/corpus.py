"""The documents of a set of files, one at a time, with an account of all that was dropped or changed."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any, TextIO

from tqdm import tqdm

from minimind_ds.config.kinds import Kind
from minimind_ds.config.settings import ReadSettings
from minimind_ds.data.read import formats, label_field, messages, plain_text, records, sources, tables
from minimind_ds.data.read.documents import KIND_OF, Document, PromptRecord, texts_of
from minimind_ds.data.read.flaws import GARBLED_MARK, flaw_of
from minimind_ds.data.read.formats import BadRecord, WrapperField
from minimind_ds.data.read.listing import UNKNOWN_ENDING, UNREACHABLE, Listing, Selection
from minimind_ds.data.read.records import Reading, WrongFields
from minimind_ds.data.read.sources import DataFile
from minimind_ds.data.read.tally import Tally
from minimind_ds.errors import InputError, name_some
from minimind_ds.privacy import shut_out

# Raise this whenever the same files would give other tokens. It is part of the cache's keys.
READER_VERSION = 6
EARLY_VERDICT_RECORDS = 1000
GLANCED_RECORDS = 100
Documents = Iterator[tuple[str, Document]]  # each with the words that say where it stands


ASIDES = (WrapperField, tables.Title, tables.BlankRow, tables.HiddenColumn)  # what a file holds besides its records


CONTROL_CHARACTER = re.compile("[\0-\7\x0e-\x1a]")


class Lines(str):
    """A document of plain text whose bounds were chosen for the user."""

    rule: str  # a key of tally.RECORD_COUNTERS


class Corpus:
    """The files that `names` stand for. Its tally is that of the last pass through `documents`."""

    def __init__(
        self,
        names: Sequence[str],
        settings: ReadSettings,
        selection: Selection | None = None,
        on_progress: Callable[[], None] = lambda: None,
        as_prompts: bool = False,
        table_columns: Sequence[str] = (),
    ) -> None:
        self._table_columns = list(table_columns)
        self._as_prompts = as_prompts
        self._rewards_read_fields = any(".py" in reward for reward in getattr(settings, "reward", []))
        self.listing = Listing(names, selection or Selection())
        self.files = self.listing.files
        # It is shown each record as it stands in its file, also those that give no document.
        self.on_record: Callable[[Any], None] = lambda value: None
        self.settings = settings.reading()
        self.on_progress = on_progress
        self.kind: Kind | None = None
        self.tally = Tally()
        if (lost := self.listing.passed_over.get(UNREACHABLE)) and not settings.skip_bad:
            self.refuse(name_some(lost), "this is a link to nothing, or cannot be read, so some data would be missing")

    def identity(self) -> object:
        """Changes whenever reading again could give other documents."""
        return self.stamps(), self.settings.model_dump()

    def stamps(self) -> object:
        """Changes with the files, with who may read them, and with this reader."""
        stamps = [(file.identity, file.path.stat(), shut_out(file.path)) for file in self.files]
        return [[name, stat.st_size, stat.st_mtime_ns, access] for name, stat, access in stamps], READER_VERSION

    def file_account(self) -> Tally:
        """Returns the account of the files alone.

        It is made anew each time, since files that are not read are no part of `identity`.
        """
        tally = Tally()
        tally.files, tally.taken = self.listing.passed_over, self.listing.notes
        if unknown := tally.files.get(UNKNOWN_ENDING):
            tally.other_warnings.append(
                f"to train on {name_some(unknown)}, name them in --data or give them a known ending"
            )
        return tally

    def documents(self, activity: str | None) -> Documents:
        """`activity` labels the progress bar, and None hides it."""
        self.tally = Tally(self._rewards_read_fields)
        found = 0
        with self._progress_bar(activity) as bar:
            for file in self.files:
                for found_here in self._documents_of(file, bar):
                    found += 1
                    if found == EARLY_VERDICT_RECORDS and not self.settings.skip_bad:
                        self._refuse_faults(file, is_early=True)
                    yield found_here
        self._refuse_faults(", ".join(map(str, self.files[:3])) + (", ..." if len(self.files) > 3 else ""))
        if not found:
            raise self.empty_error()

    def _refuse_faults(self, place: object, is_early: bool = False) -> None:
        for fault in self.tally.faults(has_template=bool(self.settings.named_fields), is_early=is_early):
            self.refuse(str(place), fault)

    def refuse(self, place: str, fault: str) -> None:
        """Stop at what would make the result wrong. With --skip-bad, warn of it once."""
        if not self.settings.skip_bad:
            raise InputError(f"{place}: {fault}. To go on all the same, pass --skip-bad.")
        if not any(warning.endswith(fault) for warning in self.tally.other_warnings):
            self.tally.other_warnings.append(f"{place}: {fault}")

    def _progress_bar(self, activity: str | None) -> tqdm:
        total, is_off = sum(file.size for file in self.files), None if activity else True
        return tqdm(total=total, desc=activity, unit="B", unit_scale=True, leave=False, disable=is_off)

    def raw_records(self) -> Iterator[tuple[str, Any]]:
        """Each parsed value with its place, for callers that read records of their own kind."""
        with tqdm(disable=True) as bar:
            for file in self.files:
                for line, value in self._values(file, bar):
                    if isinstance(value, BadRecord):
                        self.reject(self._place(file, line), value)
                    elif not isinstance(value, ASIDES):
                        yield self._place(file, line), value

    def check_first_record(self) -> None:
        """Raise at once what reading would raise at its very start."""
        with tqdm(disable=True) as bar, closing(self._values(self.files[0], bar)) as values:
            for line, value in values:
                if not isinstance(value, ASIDES):
                    next(self._readings(self._place(self.files[0], line), value), None)
                    return

    def awaits_replies(self) -> bool:
        """Whether most of the first records are prompts, and neither text nor whole conversations."""
        if self.settings.prompt_template:
            return not self.settings.reply_template
        with tqdm(disable=True) as bar, closing(self._values(self.files[0], bar)) as values:
            first = [value for _, value in islice(values, GLANCED_RECORDS) if isinstance(value, dict | list)]
        return sum(map(self._is_a_prompt, first)) > len(first) / 2

    def _is_a_prompt(self, value: Any) -> bool:
        try:
            return self._interpret_alone(value).is_prompt
        except BadRecord:
            with suppress(BadRecord):  # such as a question beside fields of the user's own
                return records.interpret_as_prompt(value, self.settings).document is not None
        return False

    def empty_error(self) -> InputError:
        """For when nothing is left to train on."""
        names = ", ".join(map(str, self.files[:3])) + (", ..." if len(self.files) > 3 else "")
        return InputError(
            "\n  ".join([f"{names}: the corpus is empty, with no text to train on", *self.tally.warnings()])
        )

    def reject(self, place: str, problem: BadRecord) -> None:
        """Refuse a bad record or, with --skip-bad, count it."""
        if self.settings.skip_bad:
            self.tally.count("bad", f"{place}: {problem}")
        elif isinstance(problem, WrongFields) and not self.tally.styles:
            raise InputError(f"{place}: {problem}.")  # the other records are likely to have the same fields
        else:
            raise InputError(f"{place}: {problem}. To count such records and go on, pass --skip-bad.")

    @staticmethod
    def _place(file: DataFile, number: int) -> str:
        return f"{file}, {'row' if file.suffix in sources.SEEKING_SUFFIXES else 'line'} {number}"

    def _documents_of(self, file: DataFile, bar: tqdm) -> Documents:
        records_seen = prompts = 0
        for line, value in self._values(file, bar):
            for place, reading in self._readings(self._place(file, line), value):
                records_seen += 1
                prompts += reading.is_prompt
                if records_seen == EARLY_VERDICT_RECORDS:
                    _refuse_prompts(file, prompts, records_seen)
                for document in self._accept(place, reading):
                    yield place, document
        _refuse_prompts(file, prompts, records_seen)

    def _readings(self, place: str, value: Any) -> Iterator[tuple[str, Reading]]:
        """Yields one for a record, several for a list of them inside an object, and none for a bad one."""
        if isinstance(value, ASIDES):
            if isinstance(value, WrapperField):
                self.tally.fields.add([value])
            elif isinstance(value, tables.Title):
                self.tally.count("title", place)
            elif isinstance(value, tables.HiddenColumn):
                self.tally.other_warnings.append(f"{place}: the column {value.name!r} is hidden, so it is left out")
            else:
                self.on_record({})
            return
        try:
            if isinstance(value, BadRecord):
                raise value
            reading = self._interpret(value)
        except BadRecord as problem:
            wrapped = formats.wrapped_list(value) if isinstance(problem, WrongFields) else None
            if wrapped is None:
                self.reject(place, problem)
                self.on_record({} if value is problem else value)
                return
            self.tally.fields.add([(name, item) for name, item in value.items() if name != wrapped])
            for number, record in enumerate(value[wrapped], 1):
                yield from self._readings(f"{place}, record {number}", record)
        else:
            self.on_record(value)
            yield place, reading

    def _interpret(self, value: Any) -> Reading:
        reading = self._interpret_alone(value)
        if reading.dropped_as == "labelled_bad" and label_field.may_be_a_class(value) and self._has_classes:
            reading = self._interpret_alone(label_field.without_label(value))
            reading.changes.add("class")
        if isinstance(value, Lines):
            reading.changes.add(value.rule)
        return reading

    def _interpret_alone(self, value: Any) -> Reading:
        if not self.settings.named_fields:
            value = messages.with_turns(value)
        return (records.interpret_as_prompt if self._as_prompts else records.interpret)(value, self.settings)

    @cached_property
    def _has_classes(self) -> bool:
        """It takes a pass of its own, so it is asked only once a record would be dropped."""
        with tqdm(disable=True) as bar:
            values = (value for file in self.files for _, value in self._values(file, bar))
            return label_field.has_classes(values, self._interpret_alone)

    def _accept(self, place: str, reading: Reading) -> Sequence[Document]:
        """Count the record, and return its documents."""
        document = reading.document
        if document is not None:
            has_marks = any(not text.isascii() and GARBLED_MARK.search(text) for text in texts_of(document))
            # A file in UTF-8 can decode as GBK or cp1252 without an error.
            if has_marks and self.settings.encoding not in (None, "utf-8-sig"):
                self.reject(place, BadRecord(f"the text looks garbled. {formats.ONE_ENCODING}"))
                return []
            if flaw := flaw_of(document, has_template=bool(self.settings.named_fields)):
                self.tally.count(flaw, place)
                return []
            if has_marks:
                self.tally.count("blemished", place)
            kind = "text" if isinstance(document, str) else KIND_OF[type(document)]
            if self.kind not in (None, kind):
                earlier = next(iter(self.tally.styles))
                raise InputError(
                    f"{place}: {reading.style} after {earlier}. Text and conversations train in separate runs, or as "
                    "separate --data entries with --data-weights."
                )
            self.kind = kind
        self.tally.add(reading, place)
        if document is None:
            return []
        if isinstance(document, PromptRecord):
            return [replace(document, place=place)]
        if isinstance(document, str) and self.settings.split_markers:
            parts = plain_text.split_at_markers(document)
            if parts is not None:
                self.tally.count("marked", place)
                return parts
            if plain_text.END_OF_TEXT in document:
                self.tally.count("spelt_marker", place)
        return [document]

    def _values(self, file: DataFile, bar: tqdm) -> formats.Values:
        head, done_before, suffix = sources.read_head(file), bar.n, file.suffix
        with sources.open_bytes(file) as (stream, bytes_read):
            if head.startswith((b"PAR1", b"ARROW1")) or suffix in sources.COLUMNAR_SUFFIXES:
                values = formats.read_columnar(stream, head, str(file))
            elif suffix in sources.WORKBOOK_SUFFIXES:
                from minimind_ds.data.read.workbook import read_workbook

                values = read_workbook(stream, self._wanted_header, file)
            else:
                encoding = self.settings.encoding or json.detect_encoding(head)
                opening = sources.decoded_head(head, encoding)
                if len(CONTROL_CHARACTER.findall(opening)) > len(opening) // 10:
                    raise InputError(f"{file} {sources.NOT_TEXT} If it is in UTF-16, pass --encoding utf-16-le.")
                values = self._parse(file, sources.as_text(stream, encoding), opening, encoding)
            for count, value in enumerate(values):
                if count % 256 == 0:
                    self.on_progress()
                    bar.update(done_before + bytes_read() - bar.n)
                yield value
        bar.update(done_before + file.size - bar.n)

    @property
    def _wanted_header(self) -> tables.Wanted:
        named = [name.strip().lower() for name in self.settings.named_fields] or self._table_columns
        return tables.Wanted(named or records.KNOWN_FIELDS, records.advice_for)

    def _parse(self, file: DataFile, text: TextIO, head: str, encoding: str) -> formats.Values:
        suffix = file.suffix
        if not head.strip() and len(head) < 1000:
            return
        if suffix in (".csv", ".tsv"):
            yield from tables.read_delimited(text, head, self._wanted_header, str(file))
        elif suffix in (".jsonl", ".ndjson", ".json") or re.match(r'\s*(\[\s*)?\{\s*"', head):
            yield from formats.read_json(text, head, str(file))
        else:
            yield from self._plain_text(file, text, head, encoding)

    def _plain_text(self, file: DataFile, text: TextIO, head: str, encoding: str) -> formats.Values:
        separator, stated = None, self.settings.text_split
        if self.settings.split_markers:
            # The first separator may follow a whole book.
            start = sources.decoded_head(sources.read_head(file, formats.MAX_RECORD_CHARACTERS), encoding)
            separator = plain_text.separator_in(start, file.suffix)
        if stated != "auto" or (self._as_prompts and not separator):
            yield from formats.read_text(text, "line" if stated == "auto" else stated, separator)
            return
        split = "file" if separator else plain_text.automatic_split(head, file.suffix)
        if split == "paragraph" and file.size > sources.HEAD_BYTES and not plain_text.has_paragraphs(head):
            raise InputError(
                f"{file}: its lines look wrapped, but no empty line ends a paragraph. Say what one document is, "
                "with --text-split line or --text-split file."
            )
        for line, value in formats.read_text(text, split, separator):
            if isinstance(value, str) and (separator or "\n" in value):
                value = Lines(value)
                value.rule = "separated" if separator else split
            yield line, value


def _refuse_prompts(file: DataFile, prompts: int, records_seen: int) -> None:
    """One conversation may lack its last reply by accident. When most do, the file is not for fine-tuning."""
    if prompts > records_seen / 2:
        raise InputError(
            f"{file}: {prompts:,} of {records_seen:,} records end with no reply, or with a placeholder. These are "
            "prompts for reinforcement learning or on-policy distillation: give them to `train` as they are, with "
            "--init-from and either --reward or --teacher."
        )
