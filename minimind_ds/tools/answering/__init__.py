"""Replies in bulk, for `generate --data` and `eval --reward`. Start reading at `answerer.py`."""
