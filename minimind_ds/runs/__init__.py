"""What a run is: its settings are merged, resolved once, stored, and migrated from earlier releases."""
