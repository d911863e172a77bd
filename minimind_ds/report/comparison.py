"""Set several runs side by side: the settings in which they differ, and their final losses over the seeds."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from minimind_ds.config.units import show_count
from minimind_ds.report.run_view import RunView

# These change how a run is carried out or watched, and not what it learns.
OPERATION = {
    *("out", "settings", "resume", "stop_after", "time_limit", "cache_dir", "save_every", "keep_every", "eval_every"),
    *("report_to", "log_samples", "price_per_hour", "memory_limit", "grad_norm_warning", "compile", "cuda_graphs"),
    *("micro_batch_size", "accumulation_steps", "gradient_checkpointing", "batching"),
}
MEASURES = {"valid_loss": "validation loss", "valid_bits_per_byte": "validation bits a byte", "loss": "training loss"}


def _settings(run: RunView) -> dict[str, Any]:
    settings = {name: value for name, value in run.info.get("settings", {}).items() if name not in OPERATION}
    settings["branch_from"] = run.info.get("branched_from")
    if run.shape and run.shape.code:  # people edit one file between runs
        settings["model_code"] = f"{settings['model_code']} ({run.shape.code.digest[:6]})"
    return settings


def _key(*values: Any) -> str:
    return json.dumps(values, sort_keys=True)


def shown(value: Any) -> str:
    """Returns a setting's value as a table has it."""
    if isinstance(value, list):
        return " ".join(map(shown, value)) or "-"
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


@dataclass(frozen=True)
class Group:
    """Runs that differ only in their seed."""

    runs: list[RunView]
    settings: dict[str, Any]  # those in which the groups differ
    losses: list[float]  # the final ones, if the runs have finished

    def as_json(self) -> dict[str, Any]:
        figures = [run.summary() for run in self.runs]
        losses = self.losses and {"mean": fmean(self.losses), "least": min(self.losses), "most": max(self.losses)}
        return {
            "runs": [str(run.folder) for run in self.runs],
            "settings": self.settings,
            "seeds": [run.info.get("settings", {}).get("seed") for run in self.runs],
            "parameters": figures[0]["parameters"],
            "flops": fmean(one["flops"] for one in figures) if all(one["flops"] for one in figures) else None,
            "final_loss": losses or None,
        }


class Comparison:
    """Its groups are sorted from the lowest final loss to the highest."""

    def __init__(self, runs: Sequence[RunView]) -> None:
        settings = [_settings(run) for run in runs]
        names = sorted({name for own in settings for name in own})
        self.differences = {
            name: {str(run.folder): own.get(name) for run, own in zip(runs, settings, strict=True)}
            for name in names
            if len({_key(own.get(name)) for own in settings}) > 1
        }
        differing = [name for name in self.differences if name != "seed"]
        # A stated rate or length changes other settings with it. Those would only crowd the table and the plots.
        typed = {"matmul", "precision", *(name for run in runs for name in run.info.get("flags", {}))}
        self.stated = [name for name in differing if name in typed]
        self.measure = _measure(runs)

        alike: dict[str, list[int]] = {}
        for number, (run, own) in enumerate(zip(runs, settings, strict=True)):
            inputs = [run.info.get(name) for name in ("data_fingerprint", "valid_fingerprint", "status")]
            inputs.append(run.info.get("config", {}).get("initial_weights"))
            alike.setdefault(_key([own.get(name) for name in differing], inputs), []).append(number)
        groups = []
        for numbers in alike.values():
            members = [runs[number] for number in numbers]
            losses = [run.summary()[self.measure] for run in members if run.info.get("status") == "finished"]
            own = {name: settings[numbers[0]].get(name) for name in differing}
            groups.append(Group(members, own, [loss for loss in losses if loss is not None]))
        self.groups = sorted(groups, key=lambda group: fmean(group.losses or [float("inf")]))
        if not self._tell_groups_apart(self.stated):
            self.stated = differing

    def _tell_groups_apart(self, names: list[str]) -> bool:
        return len({_key([group.settings[name] for name in names]) for group in self.groups}) == len(self.groups)

    def as_json(self) -> dict[str, Any]:
        groups = [group.as_json() for group in self.groups]
        return {"differences": self.differences, "measure": self.measure, "groups": groups}

    def table(self) -> list[list[str]]:
        """Returns a header, and a row for each group."""
        rows = [[*self.stated, MEASURES[self.measure], "seeds", "parameters", "FLOPs", "runs"]]
        for group in self.groups:
            figures, losses = group.as_json(), group.losses
            loss = f"{fmean(losses):.4f}" if losses else str(group.runs[0].info.get("status", "starting"))
            loss += f" ({min(losses):.4f} to {max(losses):.4f})" if len(losses) > 1 else ""
            parameters = show_count(figures["parameters"]) if figures["parameters"] else "-"
            flops = f"{figures['flops']:.2e}" if figures["flops"] else "-"
            values = [shown(group.settings[name]) for name in self.stated]
            rows.append([*values, loss, str(len(group.runs)), parameters, flops, " ".join(figures["runs"])])
        return rows

    def sweeps(self) -> dict[str, dict[str, dict[float, list[float]]]]:
        """Returns the final losses by a numeric setting, by the other settings in words, and by the setting's value."""
        sweeps: dict[str, dict[str, dict[float, list[float]]]] = {}
        # Branches of several lengths make one line, unless only their starting points tell two of them apart.
        names = [name for name in self.stated if name != "branch_from"]
        names = names if self._tell_groups_apart(names) else self.stated
        for name in names:
            lines: dict[str, dict[float, list[float]]] = {}
            for group in self.groups:
                if group.losses and type(value := group.settings[name]) in (int, float):
                    label = ", ".join(f"{other} {shown(group.settings[other])}" for other in names if other != name)
                    lines.setdefault(label, {}).setdefault(value, []).extend(group.losses)
            if len({value for line in lines.values() for value in line}) > 1:
                sweeps[name] = lines
        return sweeps


def _measure(runs: Sequence[RunView]) -> str:
    if not any("valid_loss" in run.metrics for run in runs):
        return "loss"
    tokenizers = {run.info["tokenizer_fingerprint"] for run in runs if run.info.get("tokenizer_fingerprint")}
    return "valid_bits_per_byte" if len(tokenizers) > 1 else "valid_loss"
