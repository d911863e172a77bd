"""What decides a run before its first step, for `train` and `plan` alike. Start reading at `spec.py`."""
