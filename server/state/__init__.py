"""State that sessions share: variables, staging areas and files."""
