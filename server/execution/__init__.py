"""Runs one session's ops: validation, kernels, scheduling and profiling."""
