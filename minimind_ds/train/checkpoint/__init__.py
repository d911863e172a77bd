"""A run's state, and saving and loading it."""
