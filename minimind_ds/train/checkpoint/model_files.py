"""The models that a run writes: in its checkpoints, at its end, and the copy of its base."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from minimind_ds.buckets.address import Address
from minimind_ds.config.kinds import KINDS
from minimind_ds.config.settings import templates_among
from minimind_ds.data.tokenize.chat import stop_ids_of
from minimind_ds.errors import InputError
from minimind_ds.files import atomic_folder, json_digest
from minimind_ds.model.adapters import merged
from minimind_ds.model.folder import (
    BASE,
    LABELS,
    STAGES,
    START,
    TEMPLATES,
    SavedModel,
    kept_base,
    open_model,
    write_adapter_folder,
    write_checksums,
    write_model_folder,
)
from minimind_ds.model.layers import Weights
from minimind_ds.paths import is_address
from minimind_ds.recipe.recipe import Pretraining
from minimind_ds.recipe.stages import HELD_RATE_NOTE, NOTE
from minimind_ds.runs.inputs import lasting_name
from minimind_ds.runs.spec import RunSpec
from minimind_ds.runs.state import RunState


@dataclass(frozen=True)
class ModelFiles:
    """Only rank 0 calls these."""

    spec: RunSpec
    out: Path
    address: Address | None = None  # if the run lives in a bucket

    def write_trained(self, folder: Path, weights: Weights, state: RunState, **notes: Any) -> None:
        """Write what training changes: the whole model or, under LoRA, a PEFT folder."""
        start, lora, trained = self.spec.start, self.spec.job.method.lora, self._trained(state) | notes
        if lora is None:
            self._write_model(folder, weights, trained)
        else:
            trained["base_digest"] = start.base_digest
            write_adapter_folder(folder, lora, weights, start.tokenizer, self._base_name(), trained)

    def final_folders(
        self, weights: Weights, state: RunState, notes: dict[str, Any]
    ) -> dict[str, Callable[[Path], None]]:
        """Returns what writes each, by name. `model` comes last, since it marks a run as complete."""
        trained, lora = partial(self.write_trained, weights=weights, state=state, **notes), self.spec.job.method.lora
        if lora is None:
            return {"model": trained}
        return {
            "adapter": trained,
            "model": lambda folder: self._write_model(
                folder, merged(weights, lora.scale), self._trained(state) | notes
            ),
        }

    def keep_base(self) -> None:
        """Copy the model of --init-from into the run folder once, so that the run outlives it."""
        start, path = self.spec.start, self.out / BASE
        if not self.spec.job.method.keeps_base or start.base is None:
            # A run that failed here before its first checkpoint may have left one, which `eval` would take for ours.
            if kept_base(path) and not (start.base and start.base.path.resolve() == path.resolve()):
                shutil.rmtree(path)
            return
        self._copy(start.base, path)

    def keep_start(self) -> None:
        """For RUN/best, while no step has done better than the model of --init-from. A `base` serves as well."""
        if self.spec.start.base and not self.spec.job.method.keeps_base:
            self._copy(self.spec.start.base, self.out / START)

    def _copy(self, base: SavedModel, path: Path) -> None:
        start, config = self.spec.start, self.spec.config
        # An earlier start in this folder may have left a copy that other flags had changed in another way.
        is_changed = config.settings.add_tokens or start.shape.code
        changes = json_digest([start.shape.to_dict(), config.tokenizer, config.seed])[:16] if is_changed else ""
        with suppress(InputError):
            there = open_model(path).trained
            if (there.get("copy_of"), there.get("copy_changes", "")) == (start.base_digest, changes):
                return
        weights = start.weights(config.seed, config.recipe)
        if all(torch.equal(tensor, tensor.bfloat16().float()) for tensor in weights.values()):
            weights = {name: tensor.bfloat16() for name, tensor in weights.items()}  # as most published models are
        origin = {"copy_of": start.base_digest, "copied_from": lasting_name(str(config.settings.init_from))}
        origin["copy_changes"] = changes
        if base.base:
            origin["merged"] = base.path.name
        with atomic_folder(path) as folder:
            self._write_model(folder, weights, base.trained | origin)
            write_checksums(folder)

    def _base_name(self) -> str:
        """This name is for PEFT. A hub name means the same on any machine; a local model may move or be trained on."""
        base, name = self.spec.start.base, self.spec.config.settings.init_from
        # Else the name is that of another adapter, or of a model with fewer tokens.
        if base and not base.base and not base.trained.get("merged") and not self.spec.config.settings.add_tokens:
            origin = base.trained.get("copied_from") or lasting_name(str(name))
            if not Path(origin).is_absolute() and not is_address(origin):
                return str(origin)
        return str((self.address or self.out.absolute()) / BASE)

    def _stage(self, state: RunState) -> dict[str, Any]:
        """This run, for the model card."""
        scores = state.latest_figures if state.evaluated_step == state.step else {}
        return {
            "stage": self.spec.config.stage,
            "from_model": self.spec.start.base_digest is not None,
            "steps": state.step,
            "tokens": None
            if self.spec.job.method.objective.reply_budget
            else state.tokens,  # of replies it has no count
            "scores": {name: float(f"{value:.4g}") for name, value in scores.items()},
        }

    def _trained(self, state: RunState) -> dict[str, Any]:
        row_length, context = self.spec.config.max_seq_len, state.context
        trained: dict[str, Any] = {"row_length": row_length, "kind": self.spec.data.model_kind}
        # Another's model states only the most positions that it takes, which is no length for later stages' rows.
        if context <= row_length or context < self.spec.start.shape.max_positions:
            trained["max_seq_len"] = context
        schedule = self.spec.job.schedule
        own = Pretraining(schedule.recipe.optimizer, schedule.recipe.peak_rate(schedule.tokens_per_step))
        if pretraining := schedule.recipe.pretraining if self.spec.start.base_digest else own:
            trained[NOTE] = pretraining._asdict()
        if schedule.recipe.schedule == "constant" and not self.spec.job.method.lora:
            trained[HELD_RATE_NOTE] = own.lr
        if templates := templates_among(dict(self.spec.config.settings)):
            trained[TEMPLATES] = templates
        if rows := self.spec.data.labelled_rows:
            trained[LABELS] = rows.table.names
        trained[STAGES] = [*self.spec.config.earlier_stages, self._stage(state)]
        return trained | self.spec.job.method.objective.model_notes()

    def _write_model(self, folder: Path, weights: Weights, trained: dict[str, Any]) -> None:
        start = self.spec.start
        stop_ids = stop_ids_of(start.tokenizer, KINDS[self.spec.data.model_kind].uses_chat_template)
        write_model_folder(folder, start.shape, weights, start.tokenizer, stop_ids, trained)
