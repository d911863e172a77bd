"""From a store to each step's examples, and to each rank's micro-batches."""
