"""Finding workers, and starting them on this machine or on Ray."""
