"""Properties of a back end that kernels may read, with their values for NumPy."""

from collections.abc import Mapping

from teletensor.common.device_arrays import to_host
from teletensor.common.ops.registry import Kernel

__all__ = ["cached_elements", "convolutions", "native_halves", "own_kernels", "to_host"]

# How many elements one pass can write and still have in the cache for the next pass.
cached_elements = 2**18
# A module with a library's convolution and its gradients, or None.
convolutions = None
# The ops that take 16-bit floats without widening. Their kernels may still decline, with `NotImplementedError`.
native_halves: frozenset[str] = frozenset()
# By op type, kernels that replace the registry's.
own_kernels: Mapping[str, Kernel] = {}
