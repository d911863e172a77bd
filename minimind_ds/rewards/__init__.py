"""What a reply is worth: the built-in rewards, and users' functions. Needs no torch."""
