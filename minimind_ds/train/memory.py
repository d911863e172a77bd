"""Keep a run inside its memory by shrinking the micro-batch, which does not change the update."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from minimind_ds.config.batch import BatchSize
from minimind_ds.config.units import show_bytes

NOTHING_LEFT = "Lower --max-seq-len, choose a smaller --model, or use zero2_offload.json."


@dataclass
class MemoryGuard:
    """Decides the micro-batch size and gradient checkpointing. Whoever runs the model applies them."""

    size: BatchSize
    checkpointing: bool
    limit: int  # bytes
    warn: Callable[[str], None]
    recompiles: bool = False  # whether the model is compiled for one size of micro-batch
    _exhausted: bool = False

    @contextmanager
    def quietly(self) -> Iterator[None]:
        """While an "auto" micro-batch is being fitted, shrinking it is no news."""
        warn = self.warn
        self.warn = lambda message: warn(message) if self._exhausted else None
        try:
            yield
        finally:
            self.warn = warn

    def shrink(self, cause: str) -> bool:
        """Take the next measure. False if none is left."""
        if self.size.micro_batch_size > 1:
            self.adopt(self.size.micro_batch_size // 2, self.checkpointing, cause)
        elif not self.checkpointing:
            self.adopt(1, True, cause)
        else:
            return False
        return True

    def adopt(self, rows: int, checkpointing: bool, cause: str) -> None:
        """Take whichever of these needs less memory than the present setting."""
        earlier = self.size.micro_batch_size
        pause = " Training pauses while the model is compiled again." if self.recompiles else ""
        if rows < earlier:
            self.size = self.size.capped(rows)
            self.warn(
                f"{cause}: micro-batch {earlier} -> {self.size.micro_batch_size}, "
                f"accumulation {self.size.accumulation_steps}. The update stays the same.{pause}"
            )
        if checkpointing and not self.checkpointing:
            self.checkpointing = True
            self.warn(
                f"{cause}: one row is too much, so gradient checkpointing is on. The update stays the same.{pause}"
            )

    def shrink_if_over_limit(self, peak: int) -> bool:
        """Whether it shrank. Over the limit with nothing left to shrink, the run goes on."""
        if peak <= self.limit or self._exhausted:
            return False
        cause = f"{show_bytes(peak)} of memory is over the limit of {show_bytes(self.limit)}"
        if self.shrink(cause):
            return True
        self._exhausted = True
        self.warn(f"{cause}, even with one row and gradient checkpointing. {NOTHING_LEFT}")
        return False

    def advice(self, tokens_per_step: int) -> str:
        """Returns advice for when memory ran out where the work could not be redone."""
        rows = self.size.micro_batch_size
        if rows > 1:
            return (
                f"Run again with --micro-batch-size {rows // 2} --tokens-per-step {tokens_per_step}, "
                "and no --accumulation-steps: that is the same update."
            )
        return NOTHING_LEFT if self.checkpointing else "Run again with --gradient-checkpointing."
