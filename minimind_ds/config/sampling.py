"""How a reply's tokens are chosen."""

from __future__ import annotations

from dataclasses import dataclass

GREEDY_BELOW = 1e-6  # dividing by a lower temperature could overflow


@dataclass(frozen=True)
class Sampling:
    """The defaults are those of `generate`."""

    max_new_tokens: int = 256
    temperature: float = 0.8  # 0 is greedy
    top_k: int = 50  # 0 is all
    top_p: float = 0.95
    repetition_penalty: float = 1.0

    @property
    def is_greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW
