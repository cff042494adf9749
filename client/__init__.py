"""The client: sessions, tensors, graphs and clusters."""
