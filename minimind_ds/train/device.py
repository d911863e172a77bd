"""This rank's device: which it is, what arithmetic it has, and how much memory is in use."""

from __future__ import annotations

import ctypes
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from minimind_ds.config.precision import Precision
from minimind_ds.errors import InputError

DTYPES: dict[Precision, torch.dtype] = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "bf16-weights": torch.bfloat16,
    "fp16": torch.float16,
}
# Set by `check`, so that a CPU runs a file's own precision, however slowly.
EMULATE_PRECISION = "MINIMIND_DS_EMULATE_PRECISION"
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def _cpu_requested() -> bool:
    return os.environ.get("DS_ACCELERATOR") == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def unusable_gpu() -> str | None:
    """Why torch cannot use a GPU that this machine has. None too if the user asked for the CPU."""
    if _cpu_requested() or torch.cuda.is_available():
        return None
    if not shutil.which("nvidia-smi"):
        return None
    try:
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        listing = subprocess.run(query, capture_output=True, text=True, timeout=20, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return None
    if "mismatch" in listing.stdout:
        cause = "the NVIDIA driver and its library differ in version. Reboot, or reinstall the driver."
    elif listing.returncode or not listing.stdout.strip():
        return None
    elif torch.version.cuda is None:
        cause = f"torch {torch.__version__} is a CPU build. Install a CUDA build of torch."
    else:
        cause = f"torch is built for CUDA {torch.version.cuda}. Update the driver, or install torch for an older CUDA."
    found = listing.stdout.strip().splitlines()[0]
    return f"there is a GPU ({found}) that torch cannot use: {cause} To train on the CPU, set DS_ACCELERATOR=cpu."


def pick(local_rank: int = 0) -> torch.device:
    if problem := unusable_gpu():
        raise InputError(problem)
    if _cpu_requested() or not torch.cuda.is_available():
        return torch.device("cpu")
    if local_rank >= torch.cuda.device_count():
        raise InputError(
            f"local rank {local_rank} has no GPU: {torch.cuda.device_count()} visible. Start one rank a GPU."
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    found = re.search(r"model name\s*: (.*)", _cpu_info())
    return found[1] if found else "CPU"


def _cpu_info() -> str:
    with suppress(OSError):
        return Path("/proc/cpuinfo").read_text()
    return ""


def native_formats(device: torch.device) -> list[str]:
    if device.type == "cuda":
        return ["bf16", "fp16"] if torch.cuda.get_device_capability(device)[0] >= 8 else ["fp16"]
    if os.environ.get(EMULATE_PRECISION):
        return ["bf16", "fp16"]
    return ["bf16"] if re.search(r"\b(avx512_bf16|amx_bf16|bf16)\b", _cpu_info()) else []


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    return torch.autocast(device.type, DTYPES[precision] if precision != "fp32" else None, precision != "fp32")


def tune_host(device: torch.device, local_ranks: int) -> None:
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
        peak = torch.cuda.max_memory_allocated(device)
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
    signs = ("out of memory", "allocate memory", "not enough memory", "bad_alloc", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and any(s in str(error) for s in signs))
