"""A model writes: sampling, decoding and episodes, on this machine or on a server."""
