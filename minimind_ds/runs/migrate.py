"""What earlier releases stored, in today's form. No other module knows how they differed.

It works in memory, so the files stay as they are. It goes by the fields and not by the format's number, because a run
that was begun under one release and resumed under the next has some of each.
"""

from __future__ import annotations

from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from minimind_ds.config.settings import RunSettings
from minimind_ds.data.read.corpus import READER_VERSION
from minimind_ds.data.read.listing import OTHER_SPLIT
from minimind_ds.data.sample.sampler import ORDER_VERSION
from minimind_ds.errors import InputError
from minimind_ds.recipe.recipe import Recipe
from minimind_ds.zero import deepspeed_file

Record = dict[str, Any]

SHAPE_PREFIX = "model "
RENAMED_IN_RECIPE = {"split_share": "bpe_dropout", "averages_weights": "average_weights"}
# run.json has the values that a machine made of these. Another machine should choose again, unless they were given.
OF_ONE_MACHINE = ("micro_batch_size", "accumulation_steps", "precision", "compile", "gradient_checkpointing")
FROM_FILES = "read from files"  # and not from a prepared store
FROM_FOLDERS = "read from folders"  # or from patterns
# What today's reader notices, where an earlier one made other tokens of the same files.
NEW_SINCE_READER_5 = {FROM_FOLDERS, "text by template", "separated", "file", "paragraph", "marked", "bad"}
NEW_SINCE_READER_5 |= {"garbled", "blemished"}
NEW_SINCE_READER_3 = NEW_SINCE_READER_5 | {"cut_off", "formatted", "placeholder", "other_prompts", "scored_backwards"}
NEW_SINCE_READER_3 |= {"options", "class", "tool_turns", "unscored", OTHER_SPLIT}


def migrate(state: Record) -> Record:
    """The `state` of a checkpoint's state.json, of any format."""
    if "config" in state:
        # The hash of a table's rows once covered the key of their noise.
        plan_hash = "" if state["config"].get("noise") else state.get("plan_hash", "")
        return state | {"config": migrate_config(state["config"]), "plan_hash": plan_hash}
    identity, state = state["identity"], dict(state)
    objective, method = identity.get("objective", "next token"), dict(identity.get("method", {}))
    if objective == "DPO":  # the weight was recorded only if it was given
        method.setdefault("dpo_sft_weight", _dpo_sft_weight(state["recipe"]))
    code_digest = state.get("rewards_digest", "")
    if any(".py" not in reward for reward in method.get("reward", [])):
        code_digest = "built-in rewards that paid for cut replies"  # so the rewards so far do not compare with today's
    order = identity.get("data_order", 1)
    if order == 2 and objective != "DPO" and not identity.get("data_weights"):
        order = ORDER_VERSION  # the two differ only for mixtures and for pairs
    state["config"] = {
        **{name: identity[name] for name in ("tokenizer", "data", "seed", "max_seq_len")},
        "data_weights": identity.get("data_weights", []),
        "shape": _shape(identity),
        "initial_weights": identity["initial weights"],
        "objective": objective,
        "method": method,
        "recipe": _recipe(state["recipe"]),
        "rows_per_step": state["rows_per_step"],
        "held_out": state.get("held_out", {}),
        "held_out_count": identity["documents held out of --data"],
        "valid_fingerprint": state["valid_fingerprint"],
        "code_digest": code_digest,
        "reader_version": identity.get("reader_version", 1),
        "data_order": order,
        # Only run.json has the paths and the other flags. Of these three the checkpoint has no path either.
        "settings": {
            name: value
            for name, value in method.items()
            if name not in ("teacher", "reward", "tools") and name in RunSettings.model_fields
        },
    }
    return state


def migrate_config(config: Record) -> Record:
    """The `config` of a checkpoint or of a run.json, which formats 3 and 4 have under other names."""
    recipe = {RENAMED_IN_RECIPE.get(name, name): value for name, value in config["recipe"].items()}
    if noise := config.get("noise"):
        config = config | {"task": "labels"}
        recipe["word_dropout"], recipe["bpe_dropout"] = noise
    return config | {"recipe": recipe}


def settings_in_old_run_json(run: Record) -> Record:
    """What a run.json without a `config` says, by the names of the flags and of the recipe's fields."""
    settled = run["settings"]
    values = settled | _recipe(settled) | dict.fromkeys(("steps", "epochs", "tokens", "tokens_per_step"))
    values["rows_per_step"] = settled["tokens_per_step"] // settled["max_seq_len"]
    values[settled["length_unit"]] = settled["length"]
    if "flags" in run:
        values |= {name: run["flags"].get(name) for name in OF_ONE_MACHINE}
    elif values["precision"] == "bf16-weights":  # only a JSON can ask for that
        values["precision"] = None
    if run.get("objective") == "DPO" and values.get("dpo_sft_weight") is None:
        values["dpo_sft_weight"] = _dpo_sft_weight(settled)
    # The file's content was not recorded. If it is gone, the config that DeepSpeed was given stands in.
    name = values["deepspeed_config"]
    if not Path(run.get("directory", ""), name).is_file():
        try:
            deepspeed_file.find(name)
        except InputError:
            values["deepspeed"] = run["deepspeed_config"]
    return values


def may_have_read_otherwise(reader_version: int, noticed: set[str]) -> bool:
    """Whether that reader could have made other tokens of the same files, given what today's has `noticed` in them."""
    new = {FROM_FILES} if reader_version < 3 else NEW_SINCE_READER_3 if reader_version < 5 else NEW_SINCE_READER_5
    return reader_version < READER_VERSION and not noticed.isdisjoint(new)


def settings_to_finish(reader_version: int) -> Record:
    """Today's reader refuses data that an earlier one took, and a run that began on it must be able to finish."""
    return {"skip_bad": True} if reader_version < READER_VERSION else {}


def _shape(identity: Record) -> Record:
    shape = {key.removeprefix(SHAPE_PREFIX): value for key, value in identity.items() if key.startswith(SHAPE_PREFIX)}
    has_qk_norm = shape.pop("qk_norm")
    return {"architecture": "qwen3" if has_qk_norm else "llama"} | shape


def _recipe(saved: Record) -> Record:
    """The defaults of `Recipe` are what the releases did that lack a field."""
    return asdict(Recipe(**{field.name: saved[field.name] for field in fields(Recipe) if field.name in saved}))


def _dpo_sft_weight(recipe: Record) -> float:
    return 1.0 if recipe.get("version", 1) >= 3 else 0.0
