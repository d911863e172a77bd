"""What is trained for: one short file an objective."""
