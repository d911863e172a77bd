"""What surrounds a run: check, doctor, plan, bench and report."""
