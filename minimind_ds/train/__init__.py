"""The training run: ranks, engine, step, loop, checkpoints, guards and metrics."""
