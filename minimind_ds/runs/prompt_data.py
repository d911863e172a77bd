"""Read the prompts of a run that samples its replies, and drop those that leave no room for a reply."""

from __future__ import annotations

from contextlib import closing
from typing import Any, NamedTuple

from minimind_ds.config.settings import JobSettings
from minimind_ds.data.sample.prompts import TokenisedPrompt, tokenised
from minimind_ds.data.store.cache import Cache, prepared_store_path
from minimind_ds.data.tokenize.chat import ChatFormat
from minimind_ds.data.tokenize.tokenizer import Tokenizer
from minimind_ds.errors import InputError
from minimind_ds.objectives.objective import ReplyBudget
from minimind_ds.rewards.expected import usable_prompts
from minimind_ds.runs.migrate import FROM_FILES
from minimind_ds.tools.calls import require_tool_template
from minimind_ds.tools.toolbox import Toolbox


class TokenisedPrompts(NamedTuple):
    """The usable prompts of some files, and the account of the others."""

    prompts: list[TokenisedPrompt]
    warnings: list[str]
    notes: list[str]
    not_trained: dict[str, Any]
    reply_tokens: int  # the most that a reply may have
    noticed: set[str]  # all that the reader counted, and passed over

    def _fits(self, prompt: TokenisedPrompt, max_seq_len: int) -> bool:
        return len(prompt[1]) + self.reply_tokens - 1 <= max_seq_len  # a reply's last token is a target, and no input

    def lost_share(self, max_seq_len: int) -> float:
        """Returns the share of the prompts that do not fit rows of that length."""
        return sum(not self._fits(prompt, max_seq_len) for prompt in self.prompts) / len(self.prompts)

    def within(self, max_seq_len: int, flag: str) -> TokenisedPrompts:
        """Without the prompts that are too long, since a part of one would ask something else."""
        fitting = [prompt for prompt in self.prompts if self._fits(prompt, max_seq_len)]
        room = max(0, max_seq_len - self.reply_tokens + 1)
        cause = f"over the {room:,} tokens that --max-seq-len leaves beside --max-new-tokens"
        if not fitting:
            raise InputError(f"every prompt of {flag} is {cause}")
        if not (too_long := len(self.prompts) - len(fitting)):
            return self
        warning = f"{too_long:,} of {len(self.prompts):,} prompts are dropped: they are {cause}"
        account = self.not_trained | {"records": self.not_trained["records"] | {"too_long": too_long}}
        return self._replace(prompts=fitting, warnings=[*self.warnings, warning], not_trained=account)


def trains_on_prompts(settings: JobSettings, cache: Cache) -> bool:
    """Returns whether the model is to write the replies. With a teacher and no other flag, only the data can tell."""
    if settings.samples_replies:
        return True
    if not settings.teacher or not settings.data or prepared_store_path(settings.data[:1]):
        return False
    are_prompts = cache.for_purpose("train", settings.valid).corpus(settings.data[:1]).awaits_replies()
    if are_prompts and (conflict := next(settings.conflicts_with_prompts(), None)):
        raise InputError(conflict)
    return are_prompts


def read_prompt_files(
    names: list[str], cache: Cache, tokenizer: Tokenizer, budget: ReplyBudget, rewards: list[str]
) -> TokenisedPrompts:
    """Returns the usable prompts, tokenised with the tools' schemas."""
    if store := prepared_store_path(names):
        raise InputError(f"{store} is a prepared store, and prompts need the records' fields. Pass the raw files.")
    corpus = cache.corpus(names, as_prompts=True)
    chat, schemas = ChatFormat(tokenizer, budget.thinking), []
    if budget.tools:
        require_tool_template(chat)
        with closing(Toolbox(budget.tools, should_stop=cache.on_progress)) as toolbox:
            schemas = toolbox.schemas
    usable = tokenised(usable_prompts(corpus, rewards, schemas, "reading"), corpus, chat)
    if not usable:
        raise corpus.empty_error()
    files, tally = corpus.file_account(), corpus.tally
    account = tally.not_trained() | {"files": files.not_trained()["files"]}
    warnings, notes = tally.warnings() + files.other_warnings, tally.notes() + files.notes()
    return TokenisedPrompts(usable, warnings, notes, account, budget.tokens, {FROM_FILES, *tally.counts, *files.files})
