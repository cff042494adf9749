"""The worker's memory limit, and what counts against it."""
