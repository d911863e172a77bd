"""Records in, the same records out, less copies, test questions and junk. No torch. Start at `cleaner.py`."""
