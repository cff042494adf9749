"""Graphs: building them, partitioning them by worker, and running them."""
