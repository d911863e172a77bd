"""Memory and dense 16-bit peak (fp32 accumulation) of common cards, from their makers' data sheets."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Card:
    """What `plan` knows of a GPU."""

    memory_gib: int
    peak_tflops: float
    has_bf16: bool = True
    # What it sends to the other cards of its machine. Assumed: PCIe by way of the host, or two thirds of NVLink's rate.
    peer_bytes_per_second: float = 6e9
    measured_share: float | None = None  # of its peak, for the 26M model in large steps (docs/performance.md)


CARDS = {
    "3060": Card(12, 25.5),
    "3090": Card(24, 71),
    "4060": Card(8, 30.2),
    "4090": Card(24, 165),
    "5090": Card(32, 209.5),
    "t4": Card(16, 65, has_bf16=False),
    "v100": Card(16, 125, has_bf16=False, peer_bytes_per_second=1e11),
    "a10": Card(24, 125),
    "l4": Card(24, 121),
    "a100": Card(40, 312, peer_bytes_per_second=2e11),
    "h100-pcie": Card(80, 756),
    "h100": Card(80, 989, peer_bytes_per_second=3e11, measured_share=0.25),
    "h200": Card(141, 989, peer_bytes_per_second=3e11),
}


def find_card(name: str) -> Card | None:
    """Finds it by a key of CARDS, or by the name that CUDA reports."""
    words = set(re.split(r"[\s_-]+|(?<=rtx)", name.lower()))
    if words & {"ti", "laptop", "nvl"}:
        return None  # other chips under the same number
    card = next((card for key, card in CARDS.items() if words.issuperset(key.split("-"))), None)
    memory = re.search(r"(?<![a-z\d])(\d+) ?gi?b?\b", name.lower())  # some cards come in several sizes
    return replace(card, memory_gib=int(memory[1])) if card and memory else card
