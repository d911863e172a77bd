"""Record a GPU's work once as a CUDA graph, and replay it in one launch.

A small model's kernels are so short that the host takes longer to launch them than the card takes to run them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from minimind_ds.errors import first_line
from minimind_ds.runtime import device as devices

Result = TypeVar("Result")
# The kernels are the same, but some of them add in whichever order their threads arrive.
MAX_RELATIVE_ERROR = 0.02


@functools.cache
def _stream_for(purpose: str) -> torch.cuda.Stream:
    """cuBLAS keeps a workspace for each stream, and destroying a graph frees its stream's workspace.

    So graphs that take turns share a stream, and those that live side by side do not.
    """
    return torch.cuda.Stream()


def are_close(got: list[Tensor], wanted: list[Tensor]) -> Tensor:
    """Returns whether each tensor is within rounding of its counterpart, as a tensor on the device."""
    errors = torch.stack([norm.float() for norm in torch._foreach_norm(torch._foreach_sub(got, wanted))])
    sizes = torch.stack([norm.float() for norm in torch._foreach_norm(wanted)])
    return (errors <= MAX_RELATIVE_ERROR * sizes) | ~sizes.isfinite()


def replayed(
    purpose: str,
    work: Callable[[], Result],
    agree: Callable[[Result, Result], Tensor],
    warn: Callable[[str], None],
    undo: Callable[[], object] = lambda: None,
) -> Callable[[], Result] | None:
    """Returns `work` as a graph, or None with a warning if the graph fails or gives another result on this card.

    `work` must have fixed shapes and read its inputs from fixed addresses. Each replay overwrites the last one's
    result. `undo` restores whatever inputs `work` changes, since it is run a few times here.
    """

    def tried(run: Callable[[], Result]) -> Result:
        try:
            return run()
        finally:
            undo()

    def replay() -> Result:
        graph.replay()
        return result

    graph, stream = torch.cuda.CUDAGraph(), _stream_for(purpose)
    stream.wait_stream(torch.cuda.current_stream())
    try:
        try:
            with torch.cuda.stream(stream):
                wanted = tried(work)  # this also does the one-time set-up that a graph cannot hold
                stream.synchronize()
                torch.cuda.empty_cache()  # frees earlier graphs' memory, which cannot be done during a capture
                # Other threads, such as NCCL's watchdog and our loader, go on calling CUDA meanwhile.
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    result = work()
                finally:
                    graph.capture_end()
        finally:
            torch.cuda.current_stream().wait_stream(stream)
        if agree(tried(replay), wanted).logical_not().sum().item() == 0:
            return replay
        problem = "gives other results than without one"
    except RuntimeError as error:
        if devices.is_out_of_memory(error):
            raise
        problem = f"failed ({first_line(error)})"
    warn(f"{purpose} with a CUDA graph {problem}; going on without")
    return None
