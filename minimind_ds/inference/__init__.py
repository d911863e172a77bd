"""A model in use: sampling -> decoding (the cache and the batch) -> episodes (turns and tool calls)."""
