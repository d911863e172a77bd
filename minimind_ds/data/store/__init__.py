"""Token ids on disk, and the cache of them."""
