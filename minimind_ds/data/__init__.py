"""From files to micro-batches: read -> tokenize -> store -> sample."""
