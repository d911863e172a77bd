"""`minimind-ds eval`."""

from __future__ import annotations

from pydantic import Field, PositiveInt
from tyro.conf import Positional

from minimind_ds.commands.output import JsonFlag, note, print_json, print_table
from minimind_ds.config.settings import CacheSettings


class Flags(CacheSettings):
    """Loss, perplexity and bits per byte of a model on some data. On preference pairs, DPO's loss and accuracy."""

    model: Positional[str]
    """A run folder, checkpoint, model folder, hub name or upstream .pth."""
    data: list[str] = Field(min_length=1)
    """Files, folders, globs, or one prepared store."""
    tokenizer: str | None = None
    """For a .pth, which comes with none."""
    max_seq_len: PositiveInt | None = None
    """Positions in a row. Default: what the model was trained with."""
    reference: str | None = None
    """For pairs: the model that rewards are relative to. Default: the one that DPO or LoRA started from."""
    as_json: JsonFlag = False


def run(flags: Flags) -> int:
    """Do the command, and return its exit status."""
    from minimind_ds.data.store.cache import Cache
    from minimind_ds.inference.loaded_model import LoadedModel
    from minimind_ds.tools.evaluate import evaluate_saved

    figures = evaluate_saved(
        LoadedModel(flags.model, flags.tokenizer), flags.data, Cache(flags, note), flags.max_seq_len, flags.reference
    )
    if flags.as_json:
        print_json(figures)
    else:
        print_table([(name, f"{value:,}" if name == "tokens" else f"{value:,.4f}") for name, value in figures.items()])
    return 0
