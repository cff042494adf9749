"""The connections to workers: batching, flow control, resuming, and large transfers."""
