"""The prompts of a GRPO run: those that leave room for a reply, and those that are held out."""

from __future__ import annotations

from contextlib import closing
from typing import Any, NamedTuple

from minimind_ds.config.settings import JobSettings
from minimind_ds.data.read.corpus import Corpus
from minimind_ds.data.sample.prompts import TokenisedPrompt, tokenised
from minimind_ds.data.store.cache import Cache, prepared_store_path
from minimind_ds.data.tokenize.chat import ChatFormat
from minimind_ds.data.tokenize.tokenizer import Tokenizer
from minimind_ds.errors import InputError
from minimind_ds.inference.tool_calls import require_tool_template
from minimind_ds.inference.toolbox import Toolbox
from minimind_ds.objectives.objective import ReplyBudget
from minimind_ds.rewards.prompts import usable_prompts


class PromptFiles(NamedTuple):
    """The usable prompts of some files, and the account of the others."""

    prompts: list[TokenisedPrompt]
    notes: list[str]
    remarks: list[str]
    not_trained: dict[str, Any]


def read_prompt_files(
    names: list[str], settings: JobSettings, cache: Cache, tokenizer: Tokenizer, budget: ReplyBudget, longest: int
) -> PromptFiles:
    """A prompt of more than `longest` tokens is dropped, since a part of it would ask something else."""
    if store := prepared_store_path(names):
        raise InputError(f"{store} is a prepared store, and --reward needs the records' fields. Pass the raw files.")
    corpus = Corpus(names, settings, cache.on_progress, max(2, cache.reader_version), as_prompts=True)
    chat, schemas = ChatFormat(tokenizer, budget.thinking), []
    if budget.tools:
        require_tool_template(chat)
        with closing(Toolbox(budget.tools, should_stop=cache.on_progress)) as toolbox:
            schemas = toolbox.schemas
    usable = tokenised(usable_prompts(corpus, settings.reward, schemas, "reading"), corpus, chat)
    if not usable:
        raise corpus.empty_error()
    fitting = [prompt for prompt in usable if len(prompt[1]) <= longest]
    cause = f"over the {longest:,} tokens that --max-seq-len leaves beside --max-new-tokens"
    if not fitting:
        raise InputError(f"every prompt in {', '.join(names)} is {cause}")

    files, too_long = corpus.file_account(), len(usable) - len(fitting)
    notes = corpus.tally.notes() + files.warnings
    not_trained = corpus.tally.not_trained() | {"files": files.not_trained()["files"]}
    if too_long:
        notes.append(f"{too_long:,} of {len(usable):,} prompts are dropped: they are {cause}")
        not_trained["records"]["too_long"] = too_long
    return PromptFiles(fitting, notes, corpus.tally.remarks() + files.remarks(), not_trained)
