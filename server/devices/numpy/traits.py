"""What a kernel may ask about its back end, as NumPy answers it."""

from collections.abc import Mapping

from teletensor.common.device_arrays import to_host
from teletensor.common.ops.registry import Kernel

__all__ = ["cached_elements", "convolutions", "own_kernels", "to_host", "unwidened_ops"]

# Few enough that what one pass writes is still in the cache for the next.
cached_elements = 2**18
# A library's convolution and its gradients.
convolutions = None
# By op type, kernels that replace the registry's.
own_kernels: Mapping[str, Kernel] = {}
# The op types whose kernels accumulate 16-bit floats in float32 by themselves.
unwidened_ops: frozenset[str] = frozenset()
