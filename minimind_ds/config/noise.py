"""How much a table's prompts are changed in training."""

from typing import NamedTuple


class Noise(NamedTuple):
    """Each is a chance."""

    deleted: float = 0.0  # that a word is left out
    split: float = 0.0  # that a token is spelt as two shorter ones
