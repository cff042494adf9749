"""Workers that Ray places and restarts."""
