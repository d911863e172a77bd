"""Replay a decoding step as one CUDA graph. A small model's step is all host time: some 300 tiny launches."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from minimind_ds.errors import first_line
from minimind_ds.runtime import device as devices

TOLERANCE = 0.02  # of a log-probability. The kernels are the same, so there should be no difference at all


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    """One for all decoding graphs, since cuBLAS keeps a workspace for each stream.

    Destroying a graph frees its stream's workspace. So a graph that lives beside these needs a stream of its own.
    """
    return torch.cuda.Stream()


def replayed(
    step: Callable[[], Tensor], state: Sequence[Tensor], warn: Callable[[str], None]
) -> Callable[[], Tensor] | None:
    """`step` as a graph, if that gives what `step` does on this card.

    `step` has fixed shapes, and may change the tensors of `state`, which are left as they were.
    """
    before = [tensor.clone() for tensor in state]

    def undone(run: Callable[[], Tensor]) -> Tensor:
        try:
            return run()
        finally:
            torch._foreach_copy_(list(state), before)

    def captured() -> Tensor:
        try:
            with torch.cuda.stream(stream):
                undone(step)  # cuBLAS makes its workspace
                # Other threads, such as NCCL's watchdog, go on calling CUDA meanwhile.
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    return step()
                finally:
                    graph.capture_end()
        finally:
            torch.cuda.current_stream().wait_stream(stream)

    def replay() -> Tensor:
        graph.replay()
        return result.clone()

    wanted = undone(step)  # it also does the one-time set-up that a graph cannot hold
    torch.cuda.empty_cache()  # frees earlier graphs' memory, which cannot be done during a capture
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream()
    stream.wait_stream(torch.cuda.current_stream())
    try:
        result = captured()
        agrees = torch.isclose(undone(replay), wanted, rtol=0, atol=TOLERANCE, equal_nan=True)
        if agrees.logical_not().sum().item() == 0:
            return replay
        problem = "gives other results than without one"
    except RuntimeError as error:
        if devices.is_out_of_memory(error):
            raise
        problem = f"failed ({first_line(error)})"
    warn(f"decoding with a CUDA graph {problem}; going on without")
    return None
