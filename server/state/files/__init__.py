"""The files that a worker reads and writes for its clients."""
