"""The PyTorch back end, for CUDA and for `torch:cpu`. Nothing imports it until a worker has such a device.

It runs the registry's kernels, so its arrays and its namespace behave like NumPy's. Each function of the namespace
takes the namespace as its first argument, and raises `NotImplementedError` to fall back to NumPy on the host.

`torch:cpu` exists to test the CUDA path, so nothing here may use what only a CPU can do. Invariants:

- All threads use a device's default stream. So kernels, copies and the reuse of freed memory need no further ordering.
- No index reaches a kernel unchecked. On CUDA a bad one trips an assertion that disables the GPU for the whole process.
- Values cross to and from the host only in `transfers.py`.
"""
