"""The transformer, its attention kernels, generation and model folders."""
