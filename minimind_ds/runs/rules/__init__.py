"""What each task proposes for the settings that nobody has stated."""
