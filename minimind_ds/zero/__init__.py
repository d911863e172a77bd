"""DeepSpeed JSON files: reading and linting them, and the config that the engine gets. Needs no torch."""
