"""DeepSpeed and the optimizer."""
