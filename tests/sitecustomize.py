"""Python runs this at the start of each process that the tests launch, since this folder is on their PYTHONPATH."""

import atexit
import gc

# Collecting garbage while torch is imported, and again at the exit, takes about a quarter of a short process's time.
gc.set_threshold(200_000)
atexit.register(gc.freeze)
