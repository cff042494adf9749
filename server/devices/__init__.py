"""A worker's devices, and the NumPy and PyTorch back ends that run their kernels."""
