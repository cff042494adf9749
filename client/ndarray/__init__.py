"""What makes tensors behave as NumPy arrays: their methods, and their answers to NumPy's own functions."""
