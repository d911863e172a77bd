"""Lay all that states a run's settings over each other. This is the one precedence:

    flags  >  the --settings file or run  >  the DeepSpeed JSON, if one is named  >  what the run has recorded

What none of them states is left to `resolve`. Needs no torch.
"""

from __future__ import annotations

import glob
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from minimind_ds.buckets.address import Address
from minimind_ds.buckets.copies import fetch_folder
from minimind_ds.config.settings import RIVALS, WAYS_TO_READ, JobSettings, RunSettings, TrainSettings, validated
from minimind_ds.config.settings_file import read_flags
from minimind_ds.config.units import AUTO
from minimind_ds.errors import InputError
from minimind_ds.files import default_cache_dir, json_digest
from minimind_ds.recipe.recipe import LENGTH_UNITS, Length, Recipe, stated_in
from minimind_ds.run_files import RUN, read_run
from minimind_ds.runs.migrate import migrate_config, settings_in_old_run_json, settings_to_finish
from minimind_ds.runs.run_config import RunConfig
from minimind_ds.zero.deepspeed_file import DeepSpeedFile
from minimind_ds.zero.lint import Finding, load_checked

# Values by the names of flags and of the recipe's fields. A run's record has a few more, which `_layer_of` adds.
Stated = dict[str, Any]

OF_ONE_CALL = {"settings", *(TrainSettings.model_fields.keys() - RunSettings.model_fields.keys())}
RECIPE_FIELDS = {field.name for field in fields(Recipe)} - {"length", "length_unit"}
SHAPE_OF_CURVE = ("warmup_type", "warmup_min_lr", "warmup_min_ratio", "warmup_steps", "cosine_floor")
MAY_BE_AUTO = ("weight_decay", "dropout", "bpe_dropout", "word_dropout", "fragment_length", "epochs", "task")
# What a run may have chosen for itself, and by which flags. A repeat that changes one of those chooses again.
CHOSEN_BY = {"task": {"data"}, "fragment_length": {"data", "max_seq_len", "optimizer", "target_perplexity"}}
PATHS = ("data", "valid", "deepspeed_config", "model", "init_from", "tokenizer", "cache_dir", "teacher", "model_code")
# A layer that states the key also voids these in the layers beneath it.
VOIDS: dict[str, Sequence[str]] = {
    **{name: rivals for rivals in RIVALS for name in rivals},
    **dict.fromkeys(("text_field", "text_template"), (*WAYS_TO_READ, "reply_template")),
    **dict.fromkeys(("prompt_template", "reply_template"), ("text_field", "text_template")),
    "lr": ["muon_lr", "full_rate_loss"],
    "deepspeed_config": ["deepspeed"],
    **{name: ["replay_weight"] for name in ("teacher", "reward")},
}


@dataclass(frozen=True)
class Merged:
    """All that is stated of a run."""

    settings: RunSettings
    recipe: dict[str, Any]  # the fields of `Recipe` that are stated
    rows_per_step: int | None  # of the run that is resumed
    automatic_length: Length | None  # that the rules chose for that run. Its record states it like any other
    file: DeepSpeedFile
    findings: list[Finding]  # the file's warnings and notes
    given: Stated  # by this call itself, in its flags or its --settings


@dataclass(frozen=True)
class Invocation:
    """One call of `train`: all that it states, and the flags that no later call remembers."""

    given: Stated
    flags: dict[str, Any]  # as they were typed, for run.json
    out: Path  # the run folder on this machine
    address: Address | None  # of the run, if it lives in a bucket
    branch_from: str | None
    resume: str
    stop_after: int | None
    time_limit: float | None

    @classmethod
    def of(cls, flags: TrainSettings) -> Invocation:
        given = of_call(flags)
        own = validated(TrainSettings, {name: value for name, value in given.items() if name in OF_ONE_CALL})
        if own.out is None:
            raise InputError("--out is required")
        typed = flags.model_dump(mode="json", exclude_unset=True)
        out, address = own.out, Address.of(own.out)
        if address:
            cache = Path(given.get("cache_dir") or default_cache_dir()).expanduser().absolute()
            out = cache / "runs" / json_digest(str(address))[:12] / address.name
            typed["out"] = str(address)
        return cls(given, typed, out, address, own.branch_from, own.resume, own.stop_after, own.time_limit)

    @property
    def place(self) -> Path | str:
        """The run as the user knows it."""
        return str(self.address) if self.address else self.out


def of_call(flags: JobSettings) -> Stated:
    """The flags over their --settings. That says where the run is, and so what else there is to merge."""
    own = {name: getattr(flags, name) for name in flags.model_fields_set & TrainSettings.model_fields.keys()}
    if own.get("data") == []:  # a run cannot do without, so this states nothing
        del own["data"]
    if flags.settings is None:
        return _over({}, own)
    address = Address.of(flags.settings)
    path = fetch_folder(address, [RUN]) if address else flags.settings.expanduser()
    if path.is_dir() or path.name == RUN:
        repeated = _to_repeat(recorded_in(path if path.is_dir() else path.parent))
        anew = {name for name, grounds in CHOSEN_BY.items() if repeated.get(name) and own.keys() & grounds}
        return _over({name: value for name, value in repeated.items() if name not in anew}, own)
    return _over(read_flags(path, TrainSettings.model_fields), own)


def merge(given: Stated, recorded: Sequence[Stated] = ()) -> Merged:
    """`given` is from `of_call`. `recorded` is what the run in --out has stored, the oldest first."""
    record: Stated = reduce(_over, recorded, {})
    # A run has recorded what "auto" came to, and the same command again must give just that, whatever a JSON says.
    automatic = [name for name in MAY_BE_AUTO if given.get(name) == AUTO and record]
    recorded_values = {one: record.get(one) for name in automatic for one in VOIDS.get(name, [name])}
    given = {name: value for name, value in given.items() if name not in automatic}
    # A resume keeps its step on any ranks and at any micro-batch, unless it is told another accumulation.
    if given.get("accumulation_steps") not in (None, record.get("accumulation_steps")):
        record.pop("rows_per_step", None)
    elif given.get("micro_batch_size") == "auto":
        record.pop("accumulation_steps", None)
    values = _over(record, given)
    name = str(values.get("deepspeed_config", RunSettings().deepspeed_config))
    if "deepspeed" in values:
        file, findings = DeepSpeedFile.of(Path(name), values["deepspeed"]), list[Finding]()
    else:
        file, findings = load_checked(name)
    if "deepspeed_config" in given or not record:
        of_file = stated_in(file)
        if record.get("deepspeed") == file.as_written:  # the run has decided what curve this very file stands for
            of_file |= {name: record.get(name) for name in SHAPE_OF_CURVE}
        values = reduce(_over, [of_file, recorded_values, given], record)

    flags = {name: value for name, value in values.items() if name in RunSettings.model_fields.keys() - OF_ONE_CALL}
    settings = validated(RunSettings, flags)
    if conflicts := list(settings.conflicts()):
        raise InputError("\n  ".join(conflicts))
    stated = values | {name: getattr(settings, name) for name in flags}  # as values, where a file has text
    stated = {name: value for name, value in stated.items() if value != AUTO}
    recipe = {name: value for name, value in stated.items() if name in RECIPE_FIELDS}
    for unit in filter(stated.get, LENGTH_UNITS):
        recipe |= {"length": stated[unit], "length_unit": unit}
    return Merged(settings, recipe, values.get("rows_per_step"), values.get("automatic_length"), file, findings, given)


def records_of(run: Path, checkpoint: RunConfig | None, given: Stated) -> list[Stated]:
    """What a call in the folder `run` remembers. A run with no checkpoint starts afresh, if it is given data."""
    if checkpoint is None:
        if given.get("data"):
            return []
        if not (run / RUN).is_file():
            raise InputError(f"--data is required, since {run} holds no run to resume")
        return [recorded_in(run)]
    with suppress(InputError):  # run.json may be lost. If not, it knows of changes since the checkpoint
        return records_in_checkpoint(checkpoint, recorded_in(run))
    return records_in_checkpoint(checkpoint)


def records_in_checkpoint(config: RunConfig, *later: Stated) -> list[Stated]:
    """What going on from a checkpoint remembers. A new branch has nothing else."""
    return [_layer_of(config), *later, settings_to_finish(config.reader_version)]


def recorded_in(run: Path) -> Stated:
    """The settings in a run folder's run.json."""
    saved = read_run(run)
    if "settings" not in saved:
        raise InputError(f"the run in {run} ended before it recorded its settings. Give its whole command again.")
    try:
        if "config" in saved:
            return _layer_of(RunConfig.model_validate(migrate_config(saved["config"])))
        return _seen_from(Path(saved.get("directory", "")), settings_in_old_run_json(saved))
    except (ValidationError, KeyError, TypeError):
        raise InputError(f"the settings in {run / RUN} are damaged. Give the run's whole command again.") from None


def _layer_of(config: RunConfig) -> Stated:
    values = config.flat() | {"rows_per_step": config.rows_per_step, "deepspeed": config.deepspeed or None}
    return _seen_from(Path(config.directory), values | {"automatic_length": config.automatic_length})


def _to_repeat(record: Stated) -> Stated:
    """What gives a new run the same steps, on any machine."""
    of_that_run = {"rows_per_step", "accumulation_steps", "second_warmup", "pretraining", "early_tokens", "cache_dir"}
    of_that_run |= {"automatic_length", "decays_after_warmup", "decay_gain"}
    layer = {name: value for name, value in record.items() if name not in of_that_run}
    layer.setdefault("replay_weight", 0)
    if "rows_per_step" in record:
        layer["tokens_per_step"] = record["rows_per_step"] * record["max_seq_len"]
    return layer


def _over(lower: Stated, upper: Stated) -> Stated:
    """None states nothing."""
    upper = {name: value for name, value in upper.items() if value is not None}
    void = {voided for name in upper for voided in VOIDS.get(name, ())}
    # A mixture's files may lie elsewhere now, and keep their weights. One source alone is no mixture.
    if "data" in upper and not all(
        isinstance(data := one.get("data"), list) and len(data) > 1 for one in (lower, upper)
    ):
        void.add("data_weights")
    if lower.get("optimizer") and upper.get("optimizer", lower["optimizer"]) != lower["optimizer"]:
        void |= {"embedding_rate_factor", "query_key_rate_factor", "embedding_std", "signed_norm"}
        if lower.get("muon_lr"):  # a JSON's rate for Muon is on another scale, some ten times AdamW's
            void |= {"lr", "muon_lr"}
    return {name: value for name, value in lower.items() if name not in void} | upper


def _seen_from(directory: Path, record: Stated) -> Stated:
    """A relative path means what it meant where the run was started, if it is still there."""

    def moved(flag: str, name: Any) -> Any:
        if isinstance(name, list):
            return [moved(flag, one) for one in name]
        path = directory / name
        if flag in ("reward", "tools"):  # FILE.py, or FILE.py:FUNCTION
            is_there = path.is_file() or path.with_name(path.name.partition(":")[0]).is_file()
        elif flag == "model":  # a folder may be called like a preset
            is_there = path.is_file() or (path / "config.json").is_file()
        else:
            is_inside_file = any(parent.is_file() for parent in path.parents)  # such as a workbook's sheet
            is_there = path.exists() or is_inside_file or bool(glob.glob(name, root_dir=directory, recursive=True))
        return str(path) if is_there else name

    record = {name: value for name, value in record.items() if value is not None and name not in OF_ONE_CALL}
    if directory.absolute() == Path.cwd():
        return record
    return record | {flag: moved(flag, record[flag]) for flag in (*PATHS, "reward", "tools") if flag in record}
