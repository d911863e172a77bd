"""The defaults of each stage and optimizer, the size of a step, and the learning rate over a run. Needs no torch."""
