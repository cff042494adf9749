"""State that lasts on workers: variables, staging areas and checkpoints."""
