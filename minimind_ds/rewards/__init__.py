"""What a reply is worth: the built-in rewards, the answer checker, and users' functions. Needs no torch."""

from minimind_ds.rewards.built_in import answer

__all__ = ["answer"]
