"""What a run starts from: the model's shape, its first weights, and the tokenizer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from minimind_ds.config.recipe import Recipe
from minimind_ds.config.settings import JobSettings
from minimind_ds.data.read.sources import expand
from minimind_ds.data.store.cache import Cache, prepared_store_path
from minimind_ds.data.tokenize.tokenizer import Tokenizer, load_tokenizer
from minimind_ds.errors import InputError, RunError
from minimind_ds.files import file_digest, json_digest
from minimind_ds.inference.loaded_model import tokenizer_of
from minimind_ds.model.folder import BEST, SavedModel, open_model
from minimind_ds.model.layers import Weights
from minimind_ds.model.presets import DEFAULT_PRESET, ModelShape, named_shape, read_shape
from minimind_ds.model.transformer import initial_weights
from minimind_ds.train.checkpoint.folders import Checkpoint


@dataclass(frozen=True)
class StartingModel:
    """Rank 0 works this out and sends it round, so only its disk needs the tokenizer and the first weights."""

    shape: ModelShape
    tokenizer: Tokenizer
    base: SavedModel | None  # the model of --init-from
    base_digest: str | None

    def weights(self, seed: int, recipe: Recipe) -> Weights:
        """The weights before step 1."""
        if self.base:
            return self.base.weights()
        if self.base_digest:
            raise RunError("the run must go back to the model of --init-from, which is gone. Restore it, and name it.")
        return initial_weights(self.shape, seed, recipe.embedding_std)


def _is_still_there(name: str) -> bool:
    """RUN/best is left out: it moves on when RUN is trained on."""
    path = Path(name).expanduser()
    return path.exists() and path.name != BEST


def find_starting_model(
    settings: JobSettings,
    cache: Cache,
    resumed: Checkpoint | None,
    check_shape: Callable[[ModelShape], None] = lambda shape: None,
) -> StartingModel:
    """From --init-from, or from --model and a tokenizer that is given, saved or trained.

    `check_shape` is called before any slow work.
    """
    # A resumed run has its own weights, so it may have moved to a machine without the first ones.
    if settings.init_from and (not resumed or _is_still_there(settings.init_from)):
        base = open_model(settings.init_from)
        check_shape(base.shape)
        if settings.model and named_shape(settings.model).with_vocabulary(base.shape.vocab_size) != base.shape:
            raise InputError(f"--model {settings.model} is not the shape of {settings.init_from}. Leave --model out.")
        weights = [base.path] if base.path.is_file() else sorted(base.path.glob("model*.safetensors"))
        digest = json_digest([file_digest(file) for file in weights])[:16]
        return StartingModel(base.shape, tokenizer_of(base, settings.tokenizer), base, digest)
    if resumed and not settings.model:
        shape = read_shape(resumed.path / "config.json")
    else:
        shape = named_shape(settings.model or DEFAULT_PRESET)
    check_shape(shape)
    if settings.tokenizer:
        tokenizer = load_tokenizer(settings.tokenizer)
    elif resumed and (settings.data_weights or not prepared_store_path(settings.data)):
        tokenizer = load_tokenizer(resumed.path)
    else:
        tokenizer = cache.tokenizer_for_sources(source_files(settings, cache), shape.vocab_size)
    saved_digest = resumed.state.identity.initial_weights if resumed else None
    return StartingModel(shape.with_vocabulary(tokenizer.size), tokenizer, None, saved_digest)


def source_files(settings: JobSettings, cache: Cache) -> list[list[str]]:
    """The files of each source: each --data entry under --data-weights, or else all of them together."""
    sources = [[name] for name in settings.data] if settings.data_weights else [settings.data]
    return [_without_valid(names, settings.valid, cache) for names in sources]


def _without_valid(names: list[str], valid: list[str], cache: Cache) -> list[str]:
    """`--data corpus/ --valid corpus/valid.jsonl` means the folder without that file."""
    if not valid or prepared_store_path(names) or prepared_store_path(valid):
        return names
    is_first_reader = cache.reader_version == 1
    held_out = {file.resolve() for file in expand(valid, is_first_reader).files}
    files = expand(names, is_first_reader).files
    others = [str(file) for file in files if file.resolve() not in held_out]
    return others if 0 < len(others) < len(files) else names
