"""Settings, where they come from, their units, and secrets."""
