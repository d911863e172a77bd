"""What keeps a run from going wrong: the checks before step 1, memory and divergence."""
