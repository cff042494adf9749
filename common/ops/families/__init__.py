"""One module per family of ops. Each is imported for its declarations."""
