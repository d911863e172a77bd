"""Run settings, the DeepSpeed JSON and batch arithmetic. Imports neither torch nor deepspeed."""
