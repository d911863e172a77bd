"""One loop for every objective. Start reading at `loop.py`."""
