"""What a run tells its user: the screen, the run folder and the trackers."""
