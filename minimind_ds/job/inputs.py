"""What a run starts from: the model's shape, its first weights, and the tokenizer."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from minimind_ds.config.recipe import Recipe
from minimind_ds.config.settings import JobSettings
from minimind_ds.data.store.cache import Cache, prepared_store_path
from minimind_ds.data.tokenize.tokenizer import Tokenizer, load_tokenizer
from minimind_ds.errors import InputError, RunError
from minimind_ds.inference.loaded_model import tokenizer_of
from minimind_ds.job.checkpoint import Checkpoint
from minimind_ds.job.method import Method
from minimind_ds.model.folder import BASE, BEST, SavedModel, open_model
from minimind_ds.model.layers import Weights
from minimind_ds.model.presets import DEFAULT_PRESET, PRESETS, named_shape
from minimind_ds.model.shape import ModelShape
from minimind_ds.model.transformer import initial_weights
from minimind_ds.run_files import read_run


@dataclass(frozen=True)
class StartingModel:
    """Rank 0 works this out and sends it round, so only its disk needs the tokenizer and the first weights."""

    shape: ModelShape
    tokenizer: Tokenizer
    base: SavedModel | None  # the model of --init-from, or the run's own copy of it
    base_digest: str | None
    teacher: SavedModel | None = None
    teacher_digest: str | None = None

    def weights(self, seed: int, recipe: Recipe) -> Weights:
        """The weights before step 1, without adapters."""
        if self.base:
            return self.base.weights()
        if self.base_digest:
            raise RunError("the run must go back to the model of --init-from, which is gone. Restore it, and name it.")
        return initial_weights(self.shape, seed, recipe.embedding_std)

    def warnings(self, longest_segment: int) -> list[str]:
        """For a run whose segments have up to that many positions."""
        warnings = [model.caveat for model in (self.base, self.teacher) if model]
        if self.teacher and (too_long := self.teacher.length_warning(longest_segment)):
            warnings.append(f"--teacher: {too_long}, so it teaches noise there. Lower --max-seq-len.")
        if self.shape.architecture == "qwen2" and not self.tokenizer.splits_as_qwen2:
            warnings.append(
                "transformers loads every qwen2 model with Qwen2's own tokenizer class, which garbles text under this "
                "tokenizer. Take a llama or qwen3 config, or load the tokenizer there with PreTrainedTokenizerFast."
            )
        return list(filter(None, warnings))


def _is_still_there(name: str) -> bool:
    """RUN/best is left out: it moves on when RUN is trained on."""
    path = Path(name).expanduser()
    return path.exists() and path.name != BEST


def lasting_name(name: str) -> str:
    """A model's name, whatever the working directory."""
    path = Path(name).expanduser()
    return str(path.absolute()) if path.parent.exists() else name


def find_starting_model(
    settings: JobSettings,
    cache: Cache,
    resumed: Checkpoint | None,
    method: Method | None = None,
    check_shape: Callable[[ModelShape], None] = lambda shape: None,
) -> StartingModel:
    """From --init-from, or from --model and a tokenizer that is given, saved, the teacher's or trained.

    `check_shape` is called before any slow work. Each model is opened here once, and passed on.
    """
    method = method or Method.choose(settings, None)
    method.require_base(from_model=bool(settings.init_from or resumed))
    teacher = _teacher(method.objective.teacher_name, resumed)
    teachers_tokenizer = load_tokenizer(teacher.tokenizer_folder) if teacher and teacher.tokenizer_folder else None
    if base := _base(settings.init_from, resumed, method.keeps_base):
        check_shape(base.shape)
        if settings.model and named_shape(settings.model).with_vocabulary(base.shape.vocab_size) != base.shape:
            raise InputError(f"--model {settings.model} is not the shape of {settings.init_from}. Leave --model out.")
        digest = base.trained.get("copy_of") or base.digest()
        start = StartingModel(base.shape, tokenizer_of(base, settings.tokenizer), base, digest)
    else:
        shape = resumed.state.identity.shape if resumed else PRESETS[DEFAULT_PRESET]
        if settings.model:
            shape = named_shape(settings.model)
        check_shape(shape)
        if teacher and not settings.tokenizer and not resumed:
            tokenizer = teachers_tokenizer or tokenizer_of(teacher, None)
        else:
            tokenizer = _tokenizer(settings, cache, resumed, shape.vocab_size)
        saved_digest = resumed.state.identity.initial_weights if resumed else None
        start = StartingModel(shape.with_vocabulary(tokenizer.size), tokenizer, None, saved_digest)
    if cache.reader_version < 3:  # the run began when every tokenizer was given a BOS
        start = replace(start, tokenizer=replace(start.tokenizer, separator=None))
    if teacher is None:
        return start
    _require_same_tokens(teacher, teachers_tokenizer, start.tokenizer, settings)
    return replace(start, teacher=teacher, teacher_digest=teacher.digest())


def _teacher(name: str | None, resumed: Checkpoint | None) -> SavedModel | None:
    try:
        return open_model(name) if name else None
    except InputError as error:
        need = " A run needs its teacher to the end: restore it, or name its new place." if resumed else ""
        raise InputError(f"--teacher: {error}{need}") from None


def _began_with(name: str, run: Path) -> bool:
    """Whether `name` is the --init-from that the run has recorded. A lost record contradicts no name."""
    with suppress(InputError, KeyError):
        info = read_run(run)
        recorded = info["settings"]["init_from"] or ""
        given, then = Path(name).expanduser(), Path(info.get("directory", ""), Path(recorded).expanduser())
        # On another machine the model may have had another folder, and be gone. A hub's name is never absolute.
        has_moved = given.is_absolute() and not given.parent.exists() and given.name == then.name
        return name == recorded or os.path.normpath(given.absolute()) == os.path.normpath(then.absolute()) or has_moved
    return True


def _base(name: str | None, resumed: Checkpoint | None, is_kept: bool) -> SavedModel | None:
    if not resumed:
        return open_model(name) if name else None
    if name and not _began_with(name, resumed.path.parents[1]):
        return open_model(name)  # it must prove to be the same model
    # A resumed run has its own weights, so it may have moved to a machine without the first ones.
    is_there = name is not None and _is_still_there(name)
    if is_kept and (name or resumed.state.identity.initial_weights):
        try:
            kept = open_model(resumed.path.parents[1] / BASE)
        except InputError as error:  # a lost or damaged copy is made anew, if the original is still what it was
            if not name:
                raise InputError(
                    f"the run's copy of its base is lost: {error} Name the original as --init-from."
                ) from None
            return open_model(name)
        # The original may have been trained on since. Another name is opened, and must be the same model.
        if not is_there or lasting_name(str(name)) == kept.trained.get("copied_from"):
            return kept
    return open_model(str(name)) if is_there else None


def _tokenizer(settings: JobSettings, cache: Cache, resumed: Checkpoint | None, size: int) -> Tokenizer:
    if settings.tokenizer:
        return load_tokenizer(settings.tokenizer)
    if resumed and (settings.data_weights or not prepared_store_path(settings.data)):
        return load_tokenizer(resumed.path)
    return cache.tokenizer_for_sources(source_files(settings, cache), size)


def _require_same_tokens(
    teacher: SavedModel, teachers: Tokenizer | None, tokenizer: Tokenizer, settings: JobSettings
) -> None:
    """A base model and its chat version differ in their end token, which does not matter here."""
    differs = teachers is not None and teachers.vocabulary != tokenizer.vocabulary
    if differs or teacher.shape.vocab_size < tokenizer.size:
        student = settings.init_from or settings.tokenizer or "the student"
        raise InputError(
            f"--teacher {settings.teacher} has another tokenizer than {student}, so their predictions do not compare. "
            "Start the student with the teacher's tokenizer: leave out --init-from and --tokenizer."
        )


def source_files(settings: JobSettings, cache: Cache) -> list[list[str]]:
    """The files of each source: each --data entry under --data-weights, or else all of them together."""
    sources = [[name] for name in settings.data] if settings.data_weights else [settings.data]
    return [_without_valid(names, settings.valid, cache) for names in sources]


def _without_valid(names: list[str], valid: list[str], cache: Cache) -> list[str]:
    """`--data corpus/ --valid corpus/valid.jsonl` means the folder without that file."""
    if not valid or prepared_store_path(names) or prepared_store_path(valid):
        return names
    held_out = {file.resolve() for file in cache.corpus(valid).files}
    files = cache.corpus(names).files
    others = [str(file) for file in files if file.resolve() not in held_out]
    return others if 0 < len(others) < len(files) else names
