"""Collectives: `all_reduce`, `all_gather`, `reduce_scatter` and `broadcast`.

Each is a composition of splits, copies between workers, elementwise ops and joins. So workers need nothing new for
them, and waiting, failures, gradients and tracing are those of any op.
"""
