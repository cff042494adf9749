"""Statistics, profiles and status."""
