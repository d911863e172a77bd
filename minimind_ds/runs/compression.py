"""Decide how gradients and updates travel between a run's ranks."""

from __future__ import annotations

from collections.abc import Callable

from pydantic import BaseModel

from minimind_ds.config.compression import LEVELS, Compression
from minimind_ds.config.precision import Precision
from minimind_ds.config.settings import JobSettings
from minimind_ds.config.units import show_rate, show_seconds
from minimind_ds.errors import InputError
from minimind_ds.recipe.link import Link, Load
from minimind_ds.zero.deepspeed_file import DeepSpeedFile
from minimind_ds.zero.engine_config import why_no_exchange
from minimind_ds.zero.precision import asks_for_fp32


class Choice(BaseModel, frozen=True):
    """Checkpoints hold it, so that a resume on the same ranks need not time the link again."""

    level: Compression | None  # None where DeepSpeed's own collectives run, and on one rank
    reason: str = ""
    timed_on: list[int] = []  # the ranks of each node, if the level came from a timing

    def describe(self) -> str:
        """Returns the first screen's line. It is empty on one rank."""
        if self.level in (None, "none"):
            return self.reason and f"compression none: {self.reason}"
        return f"compression {self.level}, with {LEVELS[self.level].describe()}: {self.reason}"


def stated_choice(settings: JobSettings, file: DeepSpeedFile, precision: Precision, ranks: int) -> Choice | None:
    """What follows from the settings alone. None if it takes a look at the link."""
    flag = settings.compression
    if ranks == 1:
        return Choice(level=None)
    if obstacle := why_no_exchange(file, precision):
        if flag not in (None, "auto", "none"):
            raise InputError(
                f"--compression {flag} cannot go with {obstacle}, where DeepSpeed's own collectives run. Give "
                "--compression auto, or use ZeRO stage 1 or 2 without offload, and --precision bf16 or fp32."
            )
        return Choice(level=None, reason=f"with {obstacle}, DeepSpeed's own collectives run, and nothing overlaps")
    if flag not in (None, "auto"):
        return Choice(level=flag, reason="as --compression says")
    if flag is None and (wire := file.get("communication_data_type")):
        return Choice(
            level="none" if wire == "fp32" else "bf16", reason=f"the file's communication_data_type is {wire}"
        )
    if asks_for_fp32(settings.precision, file):
        return Choice(level="none", reason="a run that asks for fp32 stays exact")
    return None


def timed_choice(saved: Choice | None, nodes: list[int], measure: Callable[[], tuple[Load, Link]]) -> Choice:
    """Makes the choice for `auto`. `nodes` has the number of ranks in each."""
    if saved and saved.timed_on == nodes:
        return saved
    load, link = measure()
    level = load.best_compression(link)
    exact, rounded = (show_seconds(load.waiting_seconds(one, link)) for one in ("none", level))
    reason = f"the link has {show_rate(link.bytes_per_second)}, so a step of {show_seconds(load.seconds)} "
    reason += f"waits only about {exact}" if level == "none" else f"waits about {rounded} in place of {exact}"
    return Choice(level=level, reason=reason, timed_on=nodes)
