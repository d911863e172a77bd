"""How the first release read data. Its runs resume on the same tokens, so none of this may be mended. Skip it."""
