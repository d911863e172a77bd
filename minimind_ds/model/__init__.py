"""The transformer, its attention kernels and model folders."""
