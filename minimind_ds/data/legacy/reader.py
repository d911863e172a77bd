"""Where the first release's reader differs from today's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minimind_ds.data.legacy import records
from minimind_ds.data.read import sources
from minimind_ds.data.read.corpus import Corpus
from minimind_ds.data.read.documents import Conversation
from minimind_ds.data.read.records import Reading
from minimind_ds.data.tokenize.chat import ChatFormat, Rendered
from minimind_ds.data.tokenize.chat_audit import ChatAudit, Losses
from minimind_ds.data.tokenize.tokenizer import Tokenizer

STORE_WARNING = (
    "{path} was prepared by the first release, which trained on replies marked as bad and left out some fields "
    "without a word. For a new run, prepare it again."
)


class FirstCorpus(Corpus):
    """Reader version 1."""

    known_columns = records.KNOWN_FIELDS
    keeps_nulls = True
    unwraps_json = False
    knows_end_of_text = False

    @staticmethod
    def list_files(names: Sequence[str]) -> sources.Listing:
        return sources.expand(names, unknown_suffixes=(".xz", ".bz2", ".arrow", ".feather"))

    def identity(self) -> object:
        settings = {"text_field", "text_split", "encoding", "skip_bad", "split_markers"}
        return self._file_stamps(), self.settings.model_dump(include=settings)

    def _interpret(self, value: Any) -> Reading:
        return Reading(*records.interpret(value, self.settings.text_field))


class _FirstChatFormat(ChatFormat):
    has_date = False
    encodes_in_parts = False


class _NoAudit(ChatAudit):
    def render(self, conversation: Conversation) -> tuple[Rendered | None, Losses]:
        return self.chat.render(conversation), Losses()


def corpus_class(reader_version: int) -> type[Corpus]:
    """What reads files for a run that began with that version."""
    return FirstCorpus if reader_version == 1 else Corpus


def audit_for(reader_version: int, tokenizer: Tokenizer) -> ChatAudit:
    """What renders conversations for such a run."""
    return _NoAudit(_FirstChatFormat(tokenizer)) if reader_version == 1 else ChatAudit(ChatFormat(tokenizer))
