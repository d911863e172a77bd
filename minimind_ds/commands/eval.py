"""`minimind-ds eval`."""

from __future__ import annotations

from pydantic import Field, PositiveInt, model_validator
from tyro.conf import Positional

from minimind_ds.commands.output import JsonFlag, note, print_json, print_table, warn
from minimind_ds.config.settings import CacheSettings


class Flags(CacheSettings):
    """A model's loss, perplexity and bits per byte on some data; its accuracy on pairs; or its benchmark scores."""

    model: Positional[str]
    """A run folder, checkpoint, model folder, hub name or upstream .pth."""
    data: list[str] = Field(default_factory=list)
    """Files, folders, globs, or one prepared store."""
    tasks: list[str] = Field(default_factory=list)
    """In place of --data: tasks of lm-evaluation-harness, or files of multiple-choice questions or minimal pairs."""
    tokenizer: str | None = None
    """For a .pth, which comes with none."""
    max_seq_len: PositiveInt | None = None
    """Positions in a row. Default: what the model was trained with."""
    reference: str | None = None
    """For pairs: the model that rewards are relative to. Default: the one that DPO or LoRA started from."""
    as_json: JsonFlag = False

    @model_validator(mode="after")
    def _data_or_tasks(self) -> Flags:
        if bool(self.data) == bool(self.tasks):
            raise ValueError("give either --data or --tasks")
        if self.tasks and (self.reference or self.max_seq_len):
            raise ValueError("--reference and --max-seq-len are for --data, not --tasks")
        return self


def _print_scores(flags: Flags) -> None:
    from minimind_ds.inference.loaded_model import open_with_tokenizer
    from minimind_ds.tools.scores import score

    scores = score(*open_with_tokenizer(flags.model, flags.tokenizer, warn), flags.tasks, flags, note)
    if flags.as_json:
        print_json({"scores": scores})
        return
    rows = [["task", "metric", "score", "standard error", "chance", "items"]]
    scored = {row["task"] for row in scores}
    for row in scores:
        if row["group"] in scored:  # C-Eval has 52 subjects; --json has their rows
            continue
        figures = ["-" if row[key] is None else f"{row[key]:.3f}" for key in ("score", "standard_error", "chance")]
        rows.append([row["task"], row["metric"], *figures, f"{row['items']:,}"])
    print_table(rows)


def run(flags: Flags) -> int:
    """Do the command, and return its exit status."""
    if flags.tasks:
        _print_scores(flags)
        return 0
    from minimind_ds.data.store.cache import Cache
    from minimind_ds.inference.loaded_model import LoadedModel
    from minimind_ds.tools.evaluate import evaluate_saved

    figures = evaluate_saved(
        LoadedModel(flags.model, flags.tokenizer, warn),
        flags.data,
        Cache(flags, note),
        flags.max_seq_len,
        flags.reference,
    )
    if flags.as_json:
        print_json(figures)
    else:
        print_table(
            [(name, f"{value:,}" if isinstance(value, int) else f"{value:,.4f}") for name, value in figures.items()]
        )
    return 0
