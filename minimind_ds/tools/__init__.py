"""The tools that a model may call. Needs no torch."""
