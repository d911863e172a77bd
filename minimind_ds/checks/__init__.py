"""Try a DeepSpeed config, a machine or a plan before a run."""
