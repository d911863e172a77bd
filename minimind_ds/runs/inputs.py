"""What a run starts from: the model's shape, its first weights, and the tokenizer."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from minimind_ds.config.settings import JobSettings
from minimind_ds.data.store.cache import Cache, prepared_store_path
from minimind_ds.data.tokenize.new_tokens import spellings, with_new_tokens
from minimind_ds.data.tokenize.tokenizer import Tokenizer
from minimind_ds.data.tokenize.tokenizer_files import load_tokenizer
from minimind_ds.errors import InputError, RunError
from minimind_ds.generation.loaded_model import tokenizer_of
from minimind_ds.hub import is_hub_name
from minimind_ds.model import code
from minimind_ds.model.folder import BASE, START, SavedModel, open_model
from minimind_ds.model.layers import EMBEDDING, HEAD, Weights
from minimind_ds.model.presets import DEFAULT_PRESET, PRESETS, initializer_range_of, named_shape, resized
from minimind_ds.model.shape import ModelCode, ModelShape
from minimind_ds.model.transformer import changed_weights, initial_weights
from minimind_ds.paths import is_in_bucket
from minimind_ds.recipe.recipe import Recipe
from minimind_ds.runs.changed_model import checked
from minimind_ds.runs.checkpoint import Checkpoint
from minimind_ds.runs.merge import Merged, recorded_in
from minimind_ds.runs.method import Method


@dataclass(frozen=True)
class StartingModel:
    """Rank 0 works this out and sends it round, so only its disk needs the tokenizer and the first weights."""

    shape: ModelShape
    tokenizer: Tokenizer
    base: SavedModel | None  # the model of --init-from, or the run's own copy of it
    base_digest: str | None
    initializer_range: float | None = None  # that a new model's config.json states
    teacher: SavedModel | None = None
    teacher_digest: str | None = None
    spellings: list[list[int]] = field(default_factory=list)  # of the tokens that `base` lacks, by its own tokens

    def weights(self, seed: int, recipe: Recipe) -> Weights:
        """The weights before step 1, without adapters."""
        if self.base:
            weights = self._with_new_tokens(self.base.weights())
            return weights if self.base.shape.code else changed_weights(self.shape, weights, seed)
        if self.base_digest:
            raise RunError("the run must go back to the model of --init-from, which is gone. Restore it, and name it.")
        return initial_weights(self.shape, seed, recipe.embedding_std, recipe.signed_norm, recipe.initializer_range)

    def _with_new_tokens(self, weights: Weights) -> Weights:
        """Each starts as the mean of the tokens that spelt it."""
        first = self.tokenizer.size - len(self.spellings)
        for name in weights.keys() & {EMBEDDING, HEAD} if self.spellings else ():
            old = weights[name]
            new = torch.stack([old[spelling].mean(0) for spelling in self.spellings])
            weights[name] = torch.cat([old[:first], new, old[self.tokenizer.size :]])
        return weights

    def warnings(self) -> list[str]:
        """What the user should know of the models."""
        return [model.caveat for model in (self.base, self.teacher) if model and model.caveat]


def lasting_name(name: str) -> str:
    """A model's name, whatever the working directory."""
    return name if is_hub_name(name) or is_in_bucket(name) else str(Path(name).expanduser().absolute())


def find_starting_model(
    merged: Merged,
    cache: Cache,
    resumed: Checkpoint | None,
    method: Method,
    check_shape: Callable[[ModelShape], None] = lambda shape: None,
) -> StartingModel:
    """From --init-from, or from --model and a tokenizer that is given, saved, the teacher's or trained.

    `check_shape` is called before any slow work. Each model is opened here once, and passed on.
    """
    settings, saved = merged.settings, resumed.state.config if resumed else None
    # A checkpoint has the shape and the tokenizer, so the files that they came from are opened only if named again.
    model, named_tokenizer = (
        getattr(settings, flag) if flag in merged.given or not saved else None for flag in ("model", "tokenizer")
    )
    method.require_base(from_model=bool(settings.init_from or resumed))
    teacher = _teacher(method.objective.teacher_name, resumed)
    teachers_tokenizer = load_tokenizer(teacher.tokenizer_folder) if teacher and teacher.tokenizer_folder else None
    if resumed and resumed.state.config.initial_weights:
        base = _base_of(resumed, settings.init_from, "init_from" in merged.given, method.keeps_base)
    else:
        base = open_model(settings.init_from) if settings.init_from else None

    shape = stated_shape(settings, model, base, saved.shape if saved else None)
    check_shape(shape)
    initializer_range = initializer_range_of(model) if model and not base and not saved else None
    if resumed and (not named_tokenizer or settings.add_tokens):
        tokenizer = load_tokenizer(resumed.path)
    elif base:
        tokenizer = tokenizer_of(base, named_tokenizer)
        tokenizer = _extended(tokenizer, settings, cache) if settings.add_tokens else tokenizer
    elif named_tokenizer:
        tokenizer = load_tokenizer(named_tokenizer)
    elif teacher:
        tokenizer = teachers_tokenizer or tokenizer_of(teacher, None)
    else:
        tokenizer = cache.for_purpose("train", settings.valid).tokenizer_for_sources(
            source_files(settings), shape.vocab_size
        )
    if resumed and tokenizer.chat_template == tokenizer.chatml():  # the run may have given it a switch for thoughts
        tokenizer = replace(tokenizer, own_chat_template=load_tokenizer(resumed.path).own_chat_template)
    elif not resumed and not method.objective.reply_budget:
        tokenizer = cache.for_purpose("train", settings.valid).with_template_for(source_files(settings), tokenizer)
    if not base and not saved and shape.architecture == "qwen2" and not tokenizer.splits_as_qwen2:
        raise InputError(
            "transformers loads every qwen2 model with Qwen2's own tokenizer class, which would garble text under "
            "this tokenizer. Give a llama or qwen3 config as --model, or Qwen's tokenizer as --tokenizer."
        )

    digest = _digest(base) if base else saved.initial_weights if saved else None
    shape = with_code(shape.with_vocabulary(tokenizer.size), settings, base, saved.shape if saved else None)
    start = StartingModel(shape, tokenizer, base, digest, initializer_range)
    if base and settings.add_tokens:
        old = load_tokenizer(base.tokenizer_folder or str(settings.tokenizer))
        start = replace(start, spellings=spellings(old, tokenizer))
    if teacher is None:
        return start
    teacher.require_code()
    _require_same_tokens(teacher, teachers_tokenizer, tokenizer, settings)
    return replace(start, teacher=teacher, teacher_digest=teacher.digest())


def stated_shape(
    settings: JobSettings, model: str | None, base: SavedModel | None, saved: ModelShape | None
) -> ModelShape:
    """Returns the sizes that --init-from, `model` and the flags for sizes give. `saved` is a resumed run's shape."""
    known = base.shape if base else saved
    shape = named_shape(model) if model else known or PRESETS[DEFAULT_PRESET]
    shape = resized(shape.unchanged, settings.hidden_size, settings.num_hidden_layers)
    if base and shape.with_vocabulary(base.shape.vocab_size) != base.shape.unchanged:
        stated = f"--model {model}" if model else "--hidden-size or --num-hidden-layers"
        raise InputError(f"{stated} is not the shape of {settings.init_from}. Leave it out.")
    return base.shape.unchanged if base else shape


def with_code(
    shape: ModelShape, settings: JobSettings, base: SavedModel | None, saved: ModelShape | None = None
) -> ModelShape:
    """Returns the shape as --model-code changes it. A `base` that was changed must have been so by that file."""
    given = allow_code(settings)
    if base:
        base.require_code()
    if given is None:
        return shape
    if base and base.shape.code and shape != base.shape.unchanged:
        raise InputError("--add-tokens needs a model that is not changed yet. Give it together with --model-code.")
    if base and not base.shape.code and settings.lora_rank:
        raise InputError(f"--lora-rank would leave what --model-code adds to {settings.init_from} untrained")
    for known in filter(None, (saved, base.shape if base else None)):
        if known.code and known.code.digest == given.digest and known.unchanged == shape:
            return known
    return checked(shape, given)


def allow_code(settings: JobSettings) -> ModelCode | None:
    """Every process that builds the model calls this."""
    return next(iter(code.allow([settings.model_code] if settings.model_code else [])), None)


def _extended(tokenizer: Tokenizer, settings: JobSettings, cache: Cache) -> Tokenizer:
    sources, wanted = source_files(settings), settings.add_tokens or 0
    if any(map(prepared_store_path, sources)):
        raise InputError("--add-tokens learns from text, and a prepared store has only the old tokens. Name its files.")
    corpora = map(cache.for_purpose("train", settings.valid).corpus, sources)
    documents = (document for corpus in corpora for _, document in corpus.documents("sampling"))
    extended = with_new_tokens(tokenizer, documents, wanted)
    added = extended.size - tokenizer.size
    cache.say(f"added {added:,} tokens" + (f"; the data has no use for {wanted:,}" if added < wanted else ""))
    return extended


def _digest(base: SavedModel) -> str:
    """A run's copy of its base goes by the original's."""
    return str(base.trained.get("copy_of") or base.digest())


def _teacher(name: str | None, resumed: Checkpoint | None) -> SavedModel | None:
    try:
        return open_model(name) if name else None
    except InputError as error:
        need = " A run needs its teacher to the end: restore it, or name its new place." if resumed else ""
        raise InputError(f"--teacher: {error}{need}") from None


def _base_of(resumed: Checkpoint, name: str | None, is_given: bool, is_needed: bool) -> SavedModel | None:
    """The model that a run began with, if it is still to be had. The original may be gone, or trained on since."""
    is_there = name is not None and (is_in_bucket(name) or Path(name).expanduser().exists())
    if name and is_given and is_there and not _began_with(name, resumed.run):
        return open_model(name)  # it must prove to be the same model
    # A hub's model is fetched again only if the run cannot do without it.
    originals = [name] if name and (is_there or is_needed) else []
    for candidate in (str(resumed.run / BASE), *originals, str(resumed.run / START)):
        with suppress(InputError):
            if _digest(model := open_model(candidate)) == resumed.state.config.initial_weights:
                return model
    if is_needed:
        raise InputError(
            f"the run's copy of its base, {resumed.run / BASE}, is lost or damaged. Name the original as --init-from."
        )
    return None


def _began_with(name: str, run: Path) -> bool:
    """Whether `name` is the --init-from that the run has recorded. A lost record contradicts no name."""
    with suppress(InputError):
        recorded = recorded_in(run).get("init_from", "")
        return os.path.normpath(lasting_name(name)) == os.path.normpath(lasting_name(recorded))
    return True


def _require_same_tokens(
    teacher: SavedModel, teachers: Tokenizer | None, tokenizer: Tokenizer, settings: JobSettings
) -> None:
    """A base model and its chat version differ in their end token, which does not matter here."""
    differs = teachers is not None and teachers.vocabulary != tokenizer.vocabulary
    if differs or teacher.shape.vocab_size < tokenizer.size:
        student = settings.init_from or settings.tokenizer or "the student"
        raise InputError(
            f"--teacher {settings.teacher} has another tokenizer than {student}, so their predictions do not compare. "
            "Have it write replies with `minimind-ds generate TEACHER --data PROMPTS --out replies.jsonl`, and "
            "fine-tune on those. Or start a new student with its tokenizer: leave out --init-from and --tokenizer."
        )


def source_files(settings: JobSettings) -> list[list[str]]:
    """The names of each source: each --data entry under --data-weights, or else all of them together."""
    return [[name] for name in settings.data] if settings.data_weights else [settings.data]
