"""This rank's device: which it is, what arithmetic it has, and how much memory is in use."""

from __future__ import annotations

import ctypes
import os
import re
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from minimind_ds.config.precision import Precision
from minimind_ds.errors import InputError
from minimind_ds.runtime import torch_build

DTYPES: dict[Precision, torch.dtype] = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "bf16-weights": torch.bfloat16,
    "fp16": torch.float16,
}
# Set by `check`, so that a CPU runs a file's own precision, however slowly.
EMULATE_PRECISION = "MINIMIND_DS_EMULATE_PRECISION"
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def unusable_gpu() -> tuple[str, str] | None:
    """Returns the problem and its fix, if torch cannot use a GPU that is there, unless the CPU was asked for."""
    if torch_build.cpu_requested() or (cause := _cuda_problem()) is None:
        return None
    try:
        gpus = torch_build.installed_gpus()
    except InputError as error:
        return "there is a GPU that torch cannot use", str(error)
    if not gpus and not torch.cuda.is_available():
        return None
    card = f" ({gpus[0].name}, driver {gpus[0].driver})" if gpus else ""
    return f"there is a GPU{card} that torch cannot use", f"{cause} {torch_build.install_advice(gpus)}"


def _cuda_problem() -> str | None:
    if torch.version.cuda is None and not torch.cuda.is_available():
        return f"torch {torch.__version__} is a CPU build."
    # Not `is_available`: under DeepSpeed that only asks whether there is a card.
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch's own account of a card that it has no kernels for
            torch.cuda.init()
    except RuntimeError as error:
        return f"torch {torch.__version__} does not start with this driver ({str(error).split('. ')[0].strip()})."
    for index in range(torch.cuda.device_count() if torch.version.cuda else 0):
        if not torch_build.has_kernels_for(torch.cuda.get_arch_list(), torch.cuda.get_device_capability(index)):
            return f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(index)}."
    return None


def pick(local_rank: int = 0) -> torch.device:
    """This rank's GPU, made the current one; or the CPU."""
    if problem := unusable_gpu():
        raise InputError(": ".join(problem))
    # NVIDIA's images turn TF32 on, which has only 10 bits of fp32's 23.
    torch.set_float32_matmul_precision("highest")
    if torch_build.cpu_requested() or not torch.cuda.is_available():
        return torch.device("cpu")
    if local_rank >= torch.cuda.device_count():
        raise InputError(
            f"local rank {local_rank} has no GPU: {torch.cuda.device_count()} visible. Start one rank a GPU."
        )
    torch.cuda.set_device(local_rank)
    # cuDNN's attention builds a plan for each new shape, and decoding has a new shape for each token.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return torch.device("cuda", local_rank)


def name(device: torch.device) -> str:
    """The card's or the processor's."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    found = re.search(r"model name\s*: (.*)", _cpu_info())
    return found[1] if found else "CPU"


def _cpu_info() -> str:
    with suppress(OSError):
        return Path("/proc/cpuinfo").read_text()
    return ""


def native_formats(device: torch.device) -> list[str]:
    """The 16-bit formats that the device has hardware for."""
    if device.type == "cuda":
        generation = torch.cuda.get_device_capability(device)[0]
        # DeepSpeed refuses fp16 on cards from before the V100.
        return ["bf16", "fp16"] if generation >= 8 else ["fp16"] if generation == 7 else []
    if os.environ.get(EMULATE_PRECISION):
        return ["bf16", "fp16"]
    return ["bf16"] if re.search(r"\b(avx512_bf16|amx_bf16|bf16)\b", _cpu_info()) else []


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    """Compute in `precision` over fp32 weights."""
    if precision == "fp32":
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, DTYPES[precision])


def tune_host(device: torch.device, local_ranks: int) -> None:
    """Set threads, PATH and the allocator for training."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if "OMP_NUM_THREADS" not in os.environ:
        # A launcher that binds ranks to cores has shared them out already.
        torch.set_num_threads(max(1, min(cores, (psutil.cpu_count(logical=False) or cores) // local_ranks)))
    # Compiled code is built with the venv's ninja, also when the venv is not activated.
    scripts = str(Path(sys.executable).parent)
    if scripts not in os.environ.get("PATH", "").split(os.pathsep):
        os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), scripts])
    if device.type == "cpu":
        # Keep freed activations in the process: else the kernel zeroes them anew for every micro-batch.
        _glibc("mallopt", M_MMAP_MAX, 0)
        _glibc("mallopt", M_TRIM_THRESHOLD, -1)


def _glibc(function: str, *arguments: int) -> None:
    with suppress(OSError, AttributeError):
        getattr(ctypes.CDLL("libc.so.6"), function)(*arguments)


def total_memory(device: torch.device, local_ranks: int) -> int:
    """The card's bytes, or this rank's share of the host's."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    total = int(psutil.virtual_memory().total)
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            total = min(total, int(Path(limit).read_text()))
    return total // local_ranks


def take_peak_memory(device: torch.device) -> int:
    """The peak since the last call: allocated bytes on CUDA, resident bytes on a CPU."""
    if device.type == "cuda":
        # `max_memory_allocated` first flattens and sorts over a hundred other figures.
        peak = int(torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]["peak"])
        torch.cuda.reset_peak_memory_stats(device)
        return peak
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            Path("/proc/self/clear_refs").write_text("5")
            return int(found[1]) * 1024
    return int(psutil.Process().memory_info().rss)


def release_memory(device: torch.device) -> int:
    """Hand cached memory back, start a new peak, and return what is still in use."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    else:
        _glibc("malloc_trim", 0)
    take_peak_memory(device)
    return take_peak_memory(device)


def is_out_of_memory(error: BaseException) -> bool:
    """The lack may be on the device or on the host."""
    signs = ("out of memory", "allocate memory", "not enough memory", "bad_alloc", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and any(s in str(error) for s in signs))


def read_sums(tensors: Sequence[torch.Tensor], meanwhile: Callable[[], None] = lambda: None) -> list[float]:
    """Returns each tensor's sum, with one wait for the device. `meanwhile` is called just before that wait."""
    on_device = [tensor.flatten() for tensor in tensors if tensor.is_cuda]
    joined = torch.cat(on_device) if on_device else torch.zeros(0)
    meanwhile()
    fetched = iter(joined.cpu().split([len(tensor) for tensor in on_device]) if on_device else ())
    on_host = [next(fetched) if tensor.is_cuda else tensor for tensor in tensors]
    return [float(tensor.sum(dtype=torch.float64)) for tensor in on_host]


class Stopwatch:
    """Times the work that a device is given from now until `stop`, without waiting for it."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._start = self._end = self._mark()

    def _mark(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def stop(self) -> None:
        """Mark the end."""
        self._end = self._mark()

    def has_ended(self) -> bool:
        """Whether the device has come as far as `stop`."""
        return not self._on_gpu or bool(self._end.query())

    def seconds(self) -> float:
        """Ask only once it has ended."""
        return float(self._start.elapsed_time(self._end) / 1000 if self._on_gpu else self._end - self._start)
