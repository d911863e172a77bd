"""From files to texts and conversations."""
