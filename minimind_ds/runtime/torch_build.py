"""Which build of torch suits this machine's driver and cards.

`python -m minimind_ds.runtime.torch_build` prints pip's arguments. It imports only the standard library, since
`make setup` asks it before anything is installed.
"""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from minimind_ds.errors import InputError

Capability = tuple[int, int]
TORCH_INDEX = "https://download.pytorch.org/whl"
OR_THE_CPU = "To use the CPU instead, set DS_ACCELERATOR=cpu."


@dataclass(frozen=True)
class Gpu:
    """A card, as nvidia-smi reports it."""

    name: str
    driver: int  # the major version
    capability: Capability


@dataclass(frozen=True)
class Build:
    """One of torch's wheels, and what it runs on."""

    version: str
    cuda: str | None  # the name of its index. None is the wheel that pip takes by default, for CUDA 13.
    oldest_driver: int
    oldest_card: Capability
    newest_card: Capability = (99, 0)

    def runs_on(self, gpu: Gpu) -> bool:
        """Whether both the card's driver and its generation suit."""
        return gpu.driver >= self.oldest_driver and self.oldest_card <= gpu.capability <= self.newest_card

    def pip_arguments(self) -> list[str]:
        """TORCH_INDEX_URL names a mirror of the build's index."""
        if self.cuda is None:
            return [f"torch=={self.version}"]
        index = os.environ.get("TORCH_INDEX_URL") or f"{TORCH_INDEX}/{self.cuda}"
        return [f"torch=={self.version}+{self.cuda}", "--index-url", index]


# In order of preference, from the CUDA support matrices of torch 2.11 to 2.13.
BUILDS = (
    Build("2.13.0", None, oldest_driver=580, oldest_card=(7, 5)),
    Build("2.13.0", "cu126", oldest_driver=525, oldest_card=(5, 0), newest_card=(9, 0)),
    Build("2.11.0", "cu128", oldest_driver=570, oldest_card=(7, 5)),  # the last for Blackwell on a CUDA 12 driver
)


def cpu_requested() -> bool:
    """Whether the user has asked for the CPU, whatever the machine has."""
    return os.environ.get("DS_ACCELERATOR") == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def installed_gpus() -> list[Gpu]:
    """Empty on a machine without NVIDIA's driver, and when the user has asked for the CPU."""
    if cpu_requested():
        return []
    listing = _query("name,driver_version")
    if "mismatch" in listing:
        raise InputError(f"the NVIDIA driver and its library differ in version. Reboot, or reinstall it. {OR_THE_CPU}")
    # Asked apart, because drivers before 510 refuse the whole query for this field.
    capabilities = [_version(line) for line in _query("compute_cap").splitlines()]
    gpus = []
    for index, line in enumerate(listing.splitlines()):
        name, _, driver = line.rpartition(", ")
        if driver_version := _version(driver):
            capability = capabilities[index] if index < len(capabilities) else None
            gpus.append(Gpu(name, driver_version[0], capability or (0, 0)))
    return gpus


def _query(fields: str) -> str:
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=20, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _version(text: str) -> tuple[int, int] | None:
    major, _, rest = text.strip().partition(".")
    minor = rest.partition(".")[0]
    return (int(major), int(minor)) if major.isdigit() and minor.isdigit() else None


def choose_build(gpus: Sequence[Gpu]) -> Build:
    """The first build that runs on all of `gpus`. With none, that is pip's default."""
    for build in BUILDS:
        if all(build.runs_on(gpu) for gpu in gpus):
            return build
    cards = " and ".join(dict.fromkeys(gpu.name for gpu in gpus))
    raise InputError(
        f"no build of torch runs on {cards} with driver {gpus[0].driver}. It needs driver 525 or later (570 for "
        f"Blackwell), and a Maxwell or newer card; Blackwell cannot be mixed with cards before Turing. {OR_THE_CPU}"
    )


def install_advice(gpus: Sequence[Gpu]) -> str:
    """How to get a torch that runs on `gpus`."""
    try:
        arguments = choose_build(gpus).pip_arguments()
    except InputError as error:
        return f"Update the driver: {error}"
    return f"Get a build that suits it with `pip install --force-reinstall {shlex.join(arguments)}`. {OR_THE_CPU}"


def has_kernels_for(architectures: Sequence[str], capability: Capability) -> bool:
    """Whether a build with these `torch.cuda.get_arch_list()` entries runs on a card."""
    for entry in architectures:
        kind, _, number = entry.partition("_")
        built_for = divmod(int(number.rstrip("af")), 10)
        # Machine code runs on later cards of its own generation, and PTX on all later ones.
        if built_for <= capability and (kind == "compute" or built_for[0] == capability[0]):
            return True
    return False


if __name__ == "__main__":
    try:
        print(*choose_build(installed_gpus()).pip_arguments())
    except InputError as refusal:
        sys.exit(f"error: {refusal}")
