"""TensorBoard, Weights & Biases and SwanLab. One that fails is dropped, and training goes on."""

from __future__ import annotations

import html
import importlib.util
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from minimind_ds.errors import missing_extra

PROJECT = "minimind-ds"


class Tracker(Protocol):
    """A place that a run's curves go to."""

    def log(self, step: int, metrics: dict[str, float], sample: str | None) -> None: ...
    def close(self) -> None: ...


class TensorBoard:
    """Event files in the run folder."""

    def __init__(self, folder: Path, run: dict[str, Any], next_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # The purge hides steps that an earlier process logged after its last checkpoint.
        self.writer = SummaryWriter(folder / "tensorboard", purge_step=next_step, flush_secs=10)

    def log(self, step: int, metrics: dict[str, float], sample: str | None) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        # All in one event: one for each figure would take a millisecond, which a GPU's short step feels.
        values = [Summary.Value(tag=name, simple_value=value) for name, value in metrics.items()]
        assert self.writer.file_writer
        self.writer.file_writer.add_summary(Summary(value=values), step)
        if sample:
            self.writer.add_text("sample", f"<pre>{html.escape(sample)}</pre>", step)

    def close(self) -> None:
        self.writer.close()


class WeightsAndBiases:
    """A hosted run, or an offline one."""

    def __init__(self, folder: Path, run: dict[str, Any], next_step: int) -> None:
        import wandb

        self.run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", PROJECT),
            name=folder.resolve().name,
            id=run["id"],
            resume="allow",
            dir=folder,
            config=run["settings"],
            settings=wandb.Settings(console="off", silent=True, login_timeout=10),
        )
        # Its own step may only rise, and ours falls back at a resume.
        self.run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: dict[str, float], sample: str | None) -> None:
        self.run.log({"step": step, **metrics, **({"sample": sample} if sample else {})})

    def close(self) -> None:
        self.run.finish()


class SwanLab:
    """A hosted run, or an offline one."""

    def __init__(self, folder: Path, run: dict[str, Any], next_step: int) -> None:
        import swanlab

        self.text = swanlab.Text
        self.run = swanlab.init(
            project=os.environ.get("SWANLAB_PROJECT", PROJECT),
            name=folder.resolve().name,
            id=run["id"],
            resume="allow",
            log_dir=str(folder / "swanlab"),
            settings=swanlab.Settings(interactive=False),  # else it waits for a login, while the GPU idles
            config=run["settings"],
        )

    def log(self, step: int, metrics: dict[str, float], sample: str | None) -> None:
        self.run.log({**metrics, **({"sample": self.text(sample)} if sample else {})}, step=step)

    def close(self) -> None:
        self.run.finish()


KINDS: dict[str, Callable[[Path, dict[str, Any], int], Tracker]] = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
    "swanlab": SwanLab,
}


def require_installed(names: Sequence[str]) -> None:
    """Refuse, before the run starts, a tracker whose package is missing."""
    for name in KINDS.keys() & set(names):
        if importlib.util.find_spec(name) is None:
            raise missing_extra(name, f"--report-to {name}")


class Trackers:
    """This puts all trackers of a run, behind one call."""

    def __init__(
        self, names: Sequence[str], folder: Path, run: dict[str, Any], next_step: int, warn: Callable[[str], None]
    ) -> None:
        self._warn = warn
        self._live: dict[str, Tracker] = {}
        for name in sorted(KINDS.keys() & set(names)):
            with self._guarded(name):
                self._live[name] = KINDS[name](folder, run, next_step)

    @contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._live.pop(name, None)
            self._warn(f"{name} failed and is turned off ({type(error).__name__}: {error}); metrics.jsonl goes on")

    def log(self, record: dict[str, Any], sample: str | None) -> None:
        """Send the numbers of a line of metrics.jsonl."""
        metrics = {name: value for name, value in record.items() if name != "step" and isinstance(value, int | float)}
        for name, tracker in list(self._live.items()):
            with self._guarded(name):
                tracker.log(record["step"], metrics, sample)

    def close(self) -> None:
        for name, tracker in list(self._live.items()):
            with self._guarded(name):
                tracker.close()
