"""The flags, and the small value types that all packages share. Needs no torch."""
