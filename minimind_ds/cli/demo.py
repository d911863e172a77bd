"""`minimind-ds demo`."""

from __future__ import annotations

from pathlib import Path

from minimind_ds.config.settings import Settings, TrainSettings
from minimind_ds.config.units import Steps
from minimind_ds.errors import Paused
from minimind_ds.files import default_cache_dir
from minimind_ds.terminal import printable

PROMPTS = ("Return the", "This module provides")


class Flags(Settings):
    """Train a small model on Python's own documentation, and print what it writes."""

    out: Path = Path("runs/demo")
    """The run folder."""
    steps: Steps = 200
    """Length of the run in optimizer steps."""


def run(flags: Flags) -> int:
    """Do the command, and return its exit status."""
    from minimind_ds.api import run_training
    from minimind_ds.data.read.demo_text import write_demo_text
    from minimind_ds.runtime import launch_env

    settings = TrainSettings(
        data=[str(write_demo_text(default_cache_dir()))],
        out=flags.out,
        model="demo",
        steps=flags.steps,
        eval_every=max(1, flags.steps // 5),
        max_seq_len=256,
        tokens_per_step=4096,
        log_samples=True,  # the text is public
        compile=False,  # compiling would take longer than it saves
    )
    if run_training(settings).status == "paused":
        return Paused.exit_status
    if launch_env.local_rank() == 0 and (flags.out / "model").is_dir():
        from minimind_ds.config.replies import Sampling
        from minimind_ds.generation.loaded_model import LoadedModel

        model, sampling = LoadedModel(str(flags.out)), Sampling(max_new_tokens=60, temperature=0.6)
        for prompt in PROMPTS:
            print(printable(f"\nsample: {prompt}{''.join(model.continue_text(prompt, sampling, seed=0))}"))
        print(f"\nThe curves are in {flags.out / 'report.html'}")
    return 0
